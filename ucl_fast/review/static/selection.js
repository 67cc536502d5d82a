// Tracks which tiles of a grid are selected, by mouse and by keyboard.

import { $, formatCount, make } from "./dom.js";

const DRAG = 5; // A press becomes a drag after so many pixels.

export class Selection {
  indices = new Set();
  cursor = 0;
  #anchor = 0;

  /** `on` has the callbacks change() and open(), and accepts(key) and drop(key) for a drag onto a bucket. */
  constructor(grid, on) {
    this.grid = grid;
    this.on = on;
    grid.decorate = (element, index) => {
      element.id = `tile-${index}`;
      element.setAttribute("role", "option");
      element.setAttribute("aria-label", `Image ${index + 1} of ${grid.tiles.length}`);
      element.setAttribute("aria-selected", this.indices.has(index));
      element.classList.toggle("cursor", index === this.cursor);
    };
    grid.sheet.addEventListener("pointerdown", (event) => this.#press(event));
    grid.sheet.addEventListener("dblclick", (event) => event.target.closest(".tile") && on.open());
  }

  get rows() {
    return [...this.indices].flatMap((index) => this.grid.tiles[index].rows);
  }

  get rowCount() {
    let count = 0;
    for (const index of this.indices) count += this.grid.tiles[index].rows.length;
    return count;
  }

  set(indices, cursor = this.cursor) {
    this.indices = new Set(indices);
    this.cursor = Math.max(0, Math.min(cursor, this.grid.tiles.length - 1));
    this.grid.element.setAttribute("aria-activedescendant", `tile-${this.cursor}`);
    this.grid.draw();
    this.on.change();
  }

  /** Clears the selection and sets the cursor, after the grid has got new tiles. */
  reset(cursor) {
    this.set([], cursor);
    this.#anchor = this.cursor;
  }

  /** Selects a tile, or the `range` from the anchor to it. With `keep`, it adds a range or toggles the tile. */
  #choose(index, { range, keep }) {
    if (range) {
      const [low, high] = [Math.min(this.#anchor, index), Math.max(this.#anchor, index)];
      const span = Array.from({ length: high - low + 1 }, (_, offset) => low + offset);
      return this.set(keep ? [...this.indices, ...span] : span, index);
    }
    this.#anchor = index;
    if (!keep) return this.set([index], index);
    if (!this.indices.delete(index)) this.indices.add(index);
    this.set(this.indices, index);
  }

  /** Acts on a key, and returns whether it was one of the grid's. */
  handleKey(event) {
    const { tiles, columns, pitch, element } = this.grid;
    const keep = event.ctrlKey || event.metaKey;
    const page = columns * Math.max(1, Math.floor(element.clientHeight / pitch));
    const step = {
      ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns,
      PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity,
    }[event.key];
    if (!tiles.length) return false;
    if (step) {
      const index = Math.max(0, Math.min(this.cursor + step, tiles.length - 1));
      this.grid.reveal(index);
      if (event.shiftKey) this.#choose(index, { range: true, keep });
      else this.set(this.indices, (this.#anchor = index));
    } else if (event.key === " ") this.#choose(this.cursor, { keep: true });
    else if (event.key.toLowerCase() === "a" && keep) this.set(tiles.keys());
    else if (event.key === "i" && !keep) this.set([...tiles.keys()].filter((index) => !this.indices.has(index)));
    else if (event.key === "Escape") this.set([]);
    else if (event.key === "Enter" && !keep) this.on.open();
    else return false;
    return true;
  }

  /** Follows a press of the pointer, which becomes a click, a rectangle, or a drag of the selection. */
  #press(down) {
    if (down.button !== 0) return;
    const tile = down.target.closest(".tile");
    const index = tile && Number(tile.dataset.index);
    const keep = down.ctrlKey || down.metaKey || down.pointerType === "touch";
    const isPlain = !keep && !down.shiftKey;
    const ended = new AbortController();
    const listen = (type, handler) => addEventListener(type, handler, { signal: ended.signal });
    let drag;
    listen("pointermove", (event) => {
      if (!drag && Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) < DRAG) return;
      drag ??= isPlain && this.indices.has(index) ? this.#dragToSidebar() : this.#selectRectangle(down, !isPlain);
      drag.move(event);
    });
    listen("pointerup", () => {
      ended.abort();
      if (drag) drag.end(true);
      else if (tile) this.#choose(index, { range: down.shiftKey, keep });
      else if (isPlain) this.set([]);
    });
    listen("pointercancel", () => {
      ended.abort();
      drag?.end(false);
    });
  }

  /** Selects by a rectangle, and scrolls while the pointer is above or below the grid. */
  #selectRectangle(down, keep) {
    const { sheet, element } = this.grid;
    const onSheet = ({ clientX, clientY }) => {
      const { left, top, width, height } = sheet.getBoundingClientRect();
      return [Math.max(0, Math.min(clientX - left, width)), Math.max(0, Math.min(clientY - top, height))];
    };
    const [x0, y0] = onSheet(down);
    const before = keep ? [...this.indices] : [];
    const band = sheet.appendChild(make("div", { className: "band" }));
    let pointer = down;
    const update = () => {
      const [x, y] = onSheet(pointer);
      const [left, top, right, bottom] = [Math.min(x0, x), Math.min(y0, y), Math.max(x0, x), Math.max(y0, y)];
      Object.assign(band.style, { left: `${left}px`, top: `${top}px`, width: `${right - left}px`, height: `${bottom - top}px` });
      const inside = [...this.grid.within(left, top, right, bottom)];
      this.#anchor = inside[0] ?? this.#anchor;
      this.set([...before, ...inside], inside.at(-1));
    };
    const timer = setInterval(() => {
      const { top, bottom } = element.getBoundingClientRect();
      const beyond = Math.max(0, pointer.clientY - bottom) - Math.max(0, top - pointer.clientY);
      if (!beyond) return;
      element.scrollTop += beyond;
      update();
    }, 30);
    return {
      move(event) {
        pointer = event;
        update();
      },
      end() {
        clearInterval(timer);
        band.remove();
      },
    };
  }

  /** Lets the selection be dropped on a bucket in the sidebar. */
  #dragToSidebar() {
    const label = Object.assign($("#carried"), { hidden: false, textContent: formatCount(this.rowCount) });
    let target;
    return {
      move: ({ clientX, clientY }) => {
        Object.assign(label.style, { left: `${clientX + 12}px`, top: `${clientY + 12}px` });
        target?.classList.remove("target");
        const under = document.elementFromPoint(clientX, clientY)?.closest(".bucket");
        target = under && this.on.accepts(under.dataset.drop) ? under : null;
        target?.classList.add("target");
      },
      end: (isDropped) => {
        label.hidden = true;
        target?.classList.remove("target");
        if (target && isDropped) this.on.drop(target.dataset.drop);
      },
    };
  }
}
