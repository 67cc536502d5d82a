// A grid of tiles that has elements only for those in view.

import { make } from "./dom.js";

const GAP = 8;
const EDGE = 14;
const SPARE_LINES = 2;
const SETTLE_MS = 80;
const TALLEST = 16e6; // pixels: Firefox lays out nothing much taller

/** One tile for each row, or for each row with its near-copies. */
export function tilesOf({ rows, copies, moved }, stacked) {
  const tiles = new Map();
  for (let place = 0; place < rows.length; place++) {
    const row = rows[place];
    const key = (stacked && copies[row]) || row;
    if (!tiles.has(key)) tiles.set(key, { rows: [], moved: false });
    const tile = tiles.get(key);
    tile.rows.push(row);
    tile.moved ||= moved[0] <= place && place < moved[1];
  }
  return [...tiles.values()];
}

export class Grid {
  tiles = [];
  /** Called with each tile's element and index when it is drawn. */
  decorate = () => {};
  #shown = new Map();
  #lastTop = 0;
  #timer;

  constructor(element, size) {
    this.element = element;
    this.size = size;
    this.sheet = element.appendChild(make("div", { className: "sheet" }));
    element.addEventListener("scroll", () => this.draw(), { passive: true });
    new ResizeObserver(() => this.resize(this.size)).observe(element);
    this.#measure();
  }

  show(tiles, keepScroll) {
    this.tiles = tiles;
    this.#measure();
    if (!keepScroll) this.element.scrollTop = 0;
    this.#drawAnew();
  }

  resize(size) {
    const lines = this.element.scrollTop / this.pitch;
    const before = this.columns;
    this.size = size;
    this.#measure();
    this.element.scrollTop = ((lines * before) / this.columns) * this.pitch;
    this.#drawAnew();
  }

  #measure() {
    const width = Math.max(this.element.clientWidth - 2 * EDGE + GAP, 60);
    const fewest = Math.ceil(Math.sqrt((this.tiles.length * width) / TALLEST));
    this.columns = Math.max(1, fewest, Math.round(width / (this.size + GAP)));
    this.pitch = Math.floor(width / this.columns);
    this.sheet.style.setProperty("--side", `${this.pitch - GAP}px`);
    this.sheet.style.height = `${Math.ceil(this.tiles.length / this.columns) * this.pitch + 2 * GAP}px`;
  }

  #drawAnew() {
    for (const element of this.#shown.values()) this.#drop(element);
    this.#shown.clear();
    this.#lastTop = this.element.scrollTop;
    this.draw();
  }

  #drop(element) {
    element.firstChild.removeAttribute("src"); // which ends its request
    element.remove();
  }

  draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / this.pitch) - SPARE_LINES) * this.columns;
    const lines = Math.ceil((scrollTop + clientHeight) / this.pitch) + SPARE_LINES;
    const end = Math.min(this.tiles.length, lines * this.columns);
    for (const [index, element] of this.#shown) {
      if (index < first || index >= end) {
        this.#drop(element);
        this.#shown.delete(index);
      }
    }
    for (let index = first; index < end; index++) {
      if (!this.#shown.has(index)) this.#shown.set(index, this.sheet.appendChild(this.#tile(index)));
      this.decorate(this.#shown.get(index), index);
    }
    // Tiles that fly past are not fetched, so that the server is free for those that stay.
    clearTimeout(this.#timer);
    if (Math.abs(scrollTop - this.#lastTop) < this.pitch) this.#fetch();
    else this.#timer = setTimeout(() => this.#fetchIfStill(scrollTop), SETTLE_MS);
    this.#lastTop = scrollTop;
  }

  /** After one more frame, since on a busy machine the timer also fires between two scrolls. */
  #fetchIfStill(top) {
    requestAnimationFrame(() => setTimeout(() => this.element.scrollTop === top && this.#fetch()));
  }

  #fetch() {
    for (const [index, { firstChild: image }] of this.#shown) {
      if (!image.hasAttribute("src")) image.src = `images/${this.tiles[index].rows[0]}`;
    }
  }

  #tile(index) {
    const { rows, moved } = this.tiles[index];
    const isStack = rows.length > 1;
    const element = make("div", { className: "tile" }, make("img", { alt: "" }), isStack && make("b", {}, `×${rows.length}`));
    element.classList.toggle("stack", isStack);
    element.classList.toggle("moved", moved);
    element.dataset.index = index;
    const { left, top } = this.#corner(index);
    element.style.transform = `translate(${left}px, ${top}px)`;
    return element;
  }

  #corner(index) {
    return { left: EDGE + (index % this.columns) * this.pitch, top: GAP + Math.floor(index / this.columns) * this.pitch };
  }

  /** The tiles that a rectangle on the sheet touches. */
  *within(left, top, right, bottom) {
    const from = (at, edge) => Math.max(0, Math.floor((at - edge + GAP) / this.pitch));
    const lastColumn = Math.min(this.columns - 1, Math.floor((right - EDGE) / this.pitch));
    for (let line = from(top, GAP); line <= (bottom - GAP) / this.pitch; line++) {
      for (let column = from(left, EDGE); column <= lastColumn; column++) {
        if (line * this.columns + column < this.tiles.length) yield line * this.columns + column;
      }
    }
  }

  reveal(index) {
    const { top } = this.#corner(index);
    const lowest = top + this.pitch - this.element.clientHeight;
    this.element.scrollTop = Math.min(top - GAP, Math.max(this.element.scrollTop, lowest));
  }
}
