// Browsers refuse to start a worker from a file: address, and the site's search is one. This runs it in a hidden
// frame. The file's name stops Zensical from fetching a script for the same purpose from the network.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = Object.assign(document.createElement("iframe"), { hidden: true });
      this.frame.srcdoc = `<script src="${encodeURI(decodeURI(new URL(url, location.href)))}"></script>`;
      this.inside = new Promise((resolve) => (this.frame.onload = () => resolve(this.frame.contentWindow)));
      this.inside.then((inside) => (inside.postMessage = (data) => this.onmessage?.({ data })));
      document.body.append(this.frame);
    }

    postMessage(data) {
      this.inside.then((inside) => inside.dispatchEvent(new MessageEvent("message", { data })));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
