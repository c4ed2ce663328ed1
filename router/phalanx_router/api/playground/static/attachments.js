/** The images of the message that is being written. An image is a data URL, or null once a reload has lost it. */

import { $, element } from "./dom.js";

export function thumbnail(image, index) {
  if (!image) return element("span", "note", "[image not kept]");
  return Object.assign(element("img", "thumbnail"), { src: image, alt: `Image ${index + 1}` });
}

/** A user's message as the API takes it. */
export function contentOf({ prompt, images }) {
  const parts = images.filter(Boolean).map(url => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, ...prompt ? [{ type: "text", text: prompt }] : []] : prompt;
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    if (!$("files").accept.split(",").includes(file.type)) {
      throw new Error(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image`);
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read`));
    reader.readAsDataURL(file);
  });
}

export class Attachments {
  images = [];
  #isOffered = false;

  constructor({ onChange, onError }) {
    Object.assign(this, { onChange, onError });
    $("attach").onclick = () => $("files").click();
    $("files").onchange = () => {
      this.#addFiles([...$("files").files]);
      $("files").value = "";  // or choosing the same file again would be no change
    };
    // Cells that are copied from a spreadsheet come as text, and also as a picture of it.
    document.onpaste = event => { if (!event.clipboardData.getData("text")) this.#accept(event, event.clipboardData); };
    document.ondrop = event => this.#accept(event, event.dataTransfer);
    document.ondragover = event => {
      if (this.#isOffered && event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  /** While they are not offered, the images are hidden and wait. */
  offer(isOffered) {
    this.#isOffered = isOffered;
    $("attach").hidden = !isOffered;
    $("attached").hidden = !isOffered || !this.images.length;
    $("prompt").required = !isOffered || !this.images.some(Boolean);
  }

  /** Hands over those that go with a message. */
  take() {
    if (!this.#isOffered) return [];
    const taken = this.images.filter(Boolean);
    this.set([]);
    return taken;
  }

  set(images) {
    this.images = images;
    $("attached").replaceChildren(...images.map((image, index) => {
      const remove = Object.assign(element("button", "", "×"), { ariaLabel: `Remove image ${index + 1}` });
      remove.onclick = () => {
        this.set(this.images.filter((_, place) => place !== index));
        $("prompt").focus();
      };
      return element("div", "row", thumbnail(image, index), remove);
    }));
    this.offer(this.#isOffered);
    this.onChange();
  }

  #accept(event, { files }) {
    if (!this.#isOffered || !files.length) return;
    event.preventDefault();
    this.#addFiles([...files]);
  }

  async #addFiles(files) {
    const results = await Promise.allSettled(files.map(dataUrlOf));
    this.set([...this.images, ...results.flatMap(result => result.value ?? [])]);
    this.onError(results.find(result => result.reason)?.reason.message);
    $("prompt").focus();
  }
}
