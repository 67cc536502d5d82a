// The field with a group's name. What was typed stays there until it is saved, or Escape is pressed.

import { $ } from "./dom.js";

export class NameField {
  element = $("#name");
  /** By a group's key, the names that are not saved: {name, isRefused}. */
  #typed = new Map();
  #place;

  /** `on` has save(key, name), which returns a promise of whether that went well, and leave(). */
  constructor(on) {
    this.on = on;
    this.element.onblur = () => document.hasFocus() && this.#commit(false);
    this.element.onkeydown = (event) => {
      if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      if (event.key === "Escape") {
        this.#typed.delete(this.#place.key);
        this.#fill();
      }
      this.#commit(true);
      on.leave();
    };
  }

  get isFocused() {
    return document.activeElement === this.element;
  }

  /** The refused names, as [key, name]. */
  get refused() {
    return [...this.#typed].filter(([, { isRefused }]) => isRefused).map(([key, { name }]) => [key, name]);
  }

  edit() {
    this.element.focus();
    this.element.select();
  }

  forget() {
    this.#typed.clear();
  }

  draw(place, isShown, isEnabled) {
    if (this.isFocused && place.key !== this.#place.key) this.element.blur();
    this.#place = place;
    Object.assign(this.element, { hidden: !isShown, placeholder: `Name ${place.title} (N)`, disabled: !isEnabled });
    this.#fill(this.isFocused);
  }

  #fill(keepText = false) {
    const typed = this.#typed.get(this.#place.key);
    if (!keepText) this.element.value = typed?.name ?? this.#place.name;
    this.element.setAttribute("aria-invalid", Boolean(typed?.isRefused));
  }

  async #commit(triesAgain) {
    const { key, name: saved } = this.#place;
    const [name, before] = [this.element.value.trim(), this.#typed.get(key)];
    if (name === saved && before?.isRefused) this.#typed.delete(key);
    else if (name !== (before?.name ?? saved) || (triesAgain && before?.isRefused)) {
      const typed = { name, isRefused: false };
      this.#typed.set(key, typed);
      typed.isRefused = !(await this.on.save(key, name));
      if (!typed.isRefused && this.#typed.get(key) === typed) this.#typed.delete(key);
    }
    this.#fill(this.isFocused);
  }
}
