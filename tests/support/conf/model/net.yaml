_target_: tests.support.parts.Net
