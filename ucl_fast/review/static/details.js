// Shows the details of the image under the cursor, in the footer and in the large viewer.

import { get } from "./api.js";
import { $ } from "./dom.js";

const PAUSE_MS = 80; // A cursor that is still moving sends no request.
let timer;

export function drawDetails(grid, selection) {
  const tile = grid.tiles[selection.cursor];
  const [row] = tile?.rows ?? [];
  clearTimeout(timer);
  if (!row) return $("#details").replaceChildren();
  if ($("#viewer").open) $("#viewer img").src = `images/${row}?large`;
  const draw = ({ caption, file, problem, isInBatch, pValue, movedFrom }) => {
    if (tile !== grid.tiles[selection.cursor]) return;
    const remarks = [
      problem,
      pValue !== null && `p-value ${pValue.toPrecision(2)}`,
      !isInBatch && "from an earlier batch",
      tile.rows.length > 1 && `${tile.rows.length} near-copies`,
      movedFrom && `moved from ${movedFrom}`,
    ].filter(Boolean);
    const tick = selection.indices.has(selection.cursor) && "✓ Selected";
    Object.assign($("#details"), { textContent: [caption, ...remarks].join(" · "), title: file ?? "" });
    $("#viewer p").textContent = [tick, file ?? caption, ...remarks].filter(Boolean).join(" · ");
  };
  timer = setTimeout(() => get(`rows/${row}`).then(draw, () => $("#details").replaceChildren()), PAUSE_MS);
}
