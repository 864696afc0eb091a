"""Knowledge distillation: a student learns from the labels, and from a teacher's softened probabilities."""

from torch.nn import functional as F

from runner import Output


def loss(model, batch, run, temperature, teacher_share):
    images, labels = batch
    scores = model(images)
    student, teacher = (F.log_softmax(s / temperature, 1) for s in (scores, run.frozen["teacher"](images)))
    # The square keeps the gradient's size as the temperature changes.
    divergence = temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)
    return Output(
        {"labels": (1 - teacher_share) * F.cross_entropy(scores, labels), "teacher": teacher_share * divergence},
        {"accuracy": (scores.argmax(1) == labels).float().mean()},
    )
