// Browsers refuse to start a worker from a file: address, and the site's search is one. This runs it in a hidden
// frame. The file's name stops Zensical from fetching a script for the same purpose from the network.
if (location.protocol === "file:") {
  window.Worker = class {
    constructor(url) {
      this.frame = Object.assign(document.createElement("iframe"), { hidden: true });
      this.frame.srcdoc = `<script src="${encodeURI(decodeURI(new URL(url, location.href)))}"></script>`;
      this.inside = new Promise((resolve) => (this.frame.onload = () => resolve(this.frame.contentWindow)));
      this.inside.then((inside) => {
        inside.postMessage = (data) => setTimeout((copy) => this.onmessage?.({ data: copy }), 0, structuredClone(data));
      });
      document.body.append(this.frame);
    }

    postMessage(data) {
      const event = new MessageEvent("message", { data: structuredClone(data) });
      this.inside.then((inside) => setTimeout(() => inside.dispatchEvent(event)));
    }

    terminate() {
      this.frame.remove();
    }
  };
}
