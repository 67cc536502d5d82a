// Draws the toolbar at the top of the page, and the heading above the grid.

import { $, formatCount, formatNumber, isGroup, make } from "./dom.js";

const DESCRIPTIONS = {
  proposal: "the most typical first",
  made: "a group that you made",
  known: "learned, the most typical first",
  seen: "taken for this class, the most novel first. They are not learned unless you move them to it",
  outliers: "novel but in no group, the most novel first",
  removed: "not to be learned",
  junk: "never to be proposed again",
};

export function drawToolbar(overview) {
  const { title, batch, steps, redo, notices, isPending, isCurrent } = overview;
  const applied = isCurrent && !isPending ? "Applied" : "";
  document.title = `${title} · Review`;
  $("#title").textContent = title;
  $("#batch").textContent = `A batch of ${formatCount(batch)}`;
  $("#saved").textContent = steps.length ? `${formatCount(steps.length, "step")} saved, not applied` : applied;
  $("[data-do=undo]").title = steps.length ? `Undo: ${steps.at(-1)} (Ctrl+Z)` : "";
  $("[data-do=redo]").title = redo ? `Redo: ${redo} (Ctrl+Shift+Z)` : "";
  $("#notices").replaceChildren(...notices.map((text) => make("p", {}, text)));
  drawFinenessSlider(overview);
}

export function drawFinenessSlider({ fineness, canRegroup, isCurrent }) {
  const whyDisabled = isCurrent ? "Some of it is learned. Undo that under History to group it anew." : "";
  Object.assign($("#fineness"), { value: fineness, disabled: !canRegroup });
  drawFinenessValue(fineness);
  $("#grouping").title = canRegroup ? "Group the same batch anew (− and +)" : whyDisabled;
}

export function drawFinenessValue(value) {
  $("#fineness-value").value = value.toLocaleString("en", { signDisplay: "exceptZero" });
}

/** Draws the open bucket's title, verdict, tabs and description. A click on a tab calls `visit` with its key. */
export function drawHeading(bucket, buckets, { isScored }, visit) {
  Object.assign($("#heading"), { hidden: isGroup(bucket), textContent: bucket.title });
  $("#verdicts").hidden = !isGroup(bucket);
  $("[data-do=reject]").hidden = bucket.kind !== "proposal";
  for (const button of $("#verdicts").children) {
    button.setAttribute("aria-pressed", button.dataset.do.replace("Group", "") === bucket.verdict);
  }
  const tabs = ["known", "seen"].includes(bucket.kind) ? [["seen", "This batch"], ["known", "Learned"]] : [];
  $("#tabs").hidden = !tabs.length;
  $("#tabs").replaceChildren(...tabs.map(([kind, text]) => {
    const { key, count } = buckets.get(`${kind}-${bucket.label}`);
    const button = make("button", { onclick: () => visit(key) }, `${text} · ${formatNumber(count)}`);
    button.setAttribute("aria-pressed", key === bucket.key);
    return button;
  }));
  $("#about").textContent = describe(bucket, isScored);
  Object.assign($("#drift"), { hidden: !bucket.drift, textContent: `Possible drift. ${bucket.drift}` });
}

function describe(bucket, isScored) {
  let description = DESCRIPTIONS[bucket.kind];
  if (bucket.kind === "outliers" && !isScored) description = "in no group";
  if (bucket.kind === "watch") description = `only watched. ${bucket.reason} Name it to learn it now`;
  const title = isGroup(bucket) && bucket.name ? `${bucket.title} · ` : "";
  const confidence = bucket.confidence === null ? "" : ` Confidence ${bucket.confidence.toFixed(2)}, as proposed.`;
  return `${title}${formatCount(bucket.count)}, ${description}.${confidence}`;
}
