// Lays out image tiles in a scrolling grid. Only the tiles in view have elements.

import { make } from "./dom.js";

const GAP = 8;
const EDGE = 14;
const SPARE_LINES = 2;
const SETTLE_MS = 80;
const TALLEST = 16e6; // Firefox lays out nothing much taller than so many pixels.

/** Returns a tile for each row of a listing. If `stacked`, a row shares one tile with its near-copies. */
export function makeTiles({ rows, copies, moved }, stacked) {
  const stackOf = new Map(stacked ? Object.entries(copies) : []);
  for (const original of [...stackOf.values()]) if (!stackOf.has(original)) stackOf.set(original, original);
  const stacks = new Map();
  const tiles = [];
  rows.forEach((row, index) => {
    const isMoved = moved[0] <= index && index < moved[1];
    const stackKey = stackOf.get(row);
    const stack = stacks.get(stackKey);
    if (stack) {
      stack.rows.push(row);
      stack.moved ||= isMoved;
    } else {
      tiles.push({ rows: [row], moved: isMoved });
      if (stackKey) stacks.set(stackKey, tiles.at(-1));
    }
  });
  return tiles;
}

export class Grid {
  tiles = [];
  /** This hook is called with each tile's element and index when the tile is drawn. */
  decorate = () => {};
  /** This maps the index of each tile in view to its element. */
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

  /** Sets the tiles' size, and keeps about the same tiles in view. */
  resize(size) {
    const lines = this.element.scrollTop / this.pitch;
    const before = this.columns;
    this.size = size;
    this.#measure();
    this.element.scrollTop = ((lines * before) / this.columns) * this.pitch;
    this.#drawAnew();
  }

  /** Sets the number of columns, and the pitch: the distance from one tile to the next. */
  #measure() {
    const width = Math.max(this.element.clientWidth - 2 * EDGE + GAP, 60);
    const fewest = Math.ceil(Math.sqrt((this.tiles.length * width) / TALLEST));
    this.columns = Math.max(1, fewest, Math.round(width / (this.size + GAP)));
    this.pitch = Math.floor(width / this.columns);
    this.sheet.style.setProperty("--side", `${this.pitch - GAP}px`);
    this.sheet.style.height = `${Math.ceil(this.tiles.length / this.columns) * this.pitch + 2 * GAP}px`;
  }

  /** Replaces all tiles. An image that stays in view keeps its element, so it is not loaded and decoded again. */
  #drawAnew() {
    const old = [...this.#shown.values()];
    const loaded = old.map((element) => element.firstChild).filter((image) => image.naturalWidth);
    this.#shown.clear();
    this.#lastTop = this.element.scrollTop;
    this.draw(new Map(loaded.map((image) => [image.getAttribute("src"), image])));
    for (const element of old) this.#drop(element);
  }

  #drop(element) {
    element.querySelector("img")?.removeAttribute("src"); // This cancels its request.
    element.remove();
  }

  /** Makes the tiles that came into view and drops those that left it. `reusable` has images by their src. */
  draw(reusable = new Map()) {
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
      if (!this.#shown.has(index)) this.#shown.set(index, this.sheet.appendChild(this.#makeTile(index, reusable)));
      this.decorate(this.#shown.get(index), index);
    }
    // Tiles that fly past are not fetched, so that the server is free for those that stay.
    clearTimeout(this.#timer);
    if (Math.abs(scrollTop - this.#lastTop) < this.pitch) this.#fetch();
    else this.#timer = setTimeout(() => this.#fetchIfStill(scrollTop), SETTLE_MS);
    this.#lastTop = scrollTop;
  }

  /** Fetches images if scrolling has stopped. It waits one more frame, since on a busy machine the timer also fires between two scrolls. */
  #fetchIfStill(top) {
    requestAnimationFrame(() => setTimeout(() => this.element.scrollTop === top && this.#fetch()));
  }

  #fetch() {
    for (const [index, { firstChild: image }] of this.#shown) {
      if (!image.hasAttribute("src")) image.src = `images/${this.tiles[index].rows[0]}`;
    }
  }

  #makeTile(index, reusable) {
    const { rows, moved } = this.tiles[index];
    const isStack = rows.length > 1;
    const image = reusable.get(`images/${rows[0]}`) ?? make("img", { alt: "" });
    const element = make("div", { className: "tile" }, image, isStack && make("b", {}, `×${rows.length}`));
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

  /** Yields the indices of the tiles that a rectangle on the sheet touches. */
  *within(left, top, right, bottom) {
    const from = (at, edge) => Math.max(0, Math.floor((at - edge + GAP) / this.pitch));
    const lastColumn = Math.min(this.columns - 1, Math.floor((right - EDGE) / this.pitch));
    for (let line = from(top, GAP); line <= (bottom - GAP) / this.pitch; line++) {
      for (let column = from(left, EDGE); column <= lastColumn; column++) {
        if (line * this.columns + column < this.tiles.length) yield line * this.columns + column;
      }
    }
  }

  /** Scrolls just far enough to show a tile. */
  reveal(index) {
    const { top } = this.#corner(index);
    const lowest = top + this.pitch - this.element.clientHeight;
    this.element.scrollTop = Math.min(top - GAP, Math.max(this.element.scrollTop, lowest));
  }
}
