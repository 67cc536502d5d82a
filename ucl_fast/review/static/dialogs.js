// Shows the dialogs. Each one resolves to its answer, or to a false value if it is dismissed.

import { $, formatCount, isGroup, make, formatPercent } from "./dom.js";
import { playHeldKeys } from "./typeahead.js";

/** Opens a modal dialog. `wire` sets up its handlers, and gets the function that ends it with an answer. */
function open(dialog, wire) {
  return new Promise((resolve) => {
    const end = (answer) => {
      dialog.close();
      resolve(answer);
    };
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.showModal();
    wire(end);
    playHeldKeys();
  });
}

/** Asks a question. `yes` is the text of the confirming button; with none, the dialog can only be closed. */
function ask(title, body, yes, { focus = "#yes", wire } = {}) {
  $("#question-title").textContent = title;
  $("#question-body").replaceChildren(...body.filter(Boolean));
  Object.assign($("#yes"), { textContent: yes ?? "", hidden: !yes });
  return open($("#question"), (end) => {
    $("#no").onclick = () => end(false);
    $("#yes").onclick = ({ detail }) => detail > 1 || end(true); // A double click was meant for the dialog before.
    $(yes ? focus : "#no").focus();
    wire?.(end);
  });
}

/** Resolves to a bucket as {to}, or a new group as {name}. With `prefersNew`, only a whole name ranks a bucket first. */
export function pickTarget(title, targets, typed, prefersNew) {
  const query = Object.assign($("#query"), { value: typed });
  $("#picker-title").textContent = title;
  return open($("#picker"), (end) => {
    let options, chosen;
    const mark = (index) => {
      chosen = (index + options.length) % options.length;
      [...$("#options").children].forEach((element, at) => element.setAttribute("aria-selected", at === chosen));
      query.setAttribute("aria-activedescendant", `option-${chosen}`);
      $("#options").children[chosen]?.scrollIntoView({ block: "nearest" });
    };
    query.oninput = () => {
      const name = query.value.trim();
      const lower = name.toLowerCase();
      const rank = ({ displayName }) => (displayName === name ? -2 : displayName.toLowerCase() === lower ? -1 : displayName.toLowerCase().startsWith(lower) ? 0 : 1);
      const matches = targets.filter(({ displayName }) => displayName.toLowerCase().includes(lower)).sort((a, b) => rank(a) - rank(b));
      options = matches.map((bucket) => ({
        text: bucket.displayName,
        note: isGroup(bucket) ? `group of ${formatCount(bucket.count)}` : "known class",
        answer: { to: bucket.key },
      }));
      if (name && !matches.some((bucket) => rank(bucket) < 0)) options[prefersNew ? "unshift" : "push"]({ text: name, note: "new class", answer: { name } });
      $("#options").replaceChildren(...options.map(({ text, note, answer }, index) =>
        make("div", { id: `option-${index}`, role: "option", onclick: () => end(answer) },
          make("span", {}, text), make("span", { className: "soft" }, note))));
      mark(0);
    };
    query.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (!options.length || event.isComposing || !(step || event.key === "Enter")) return;
      event.preventDefault();
      if (step) mark(chosen + step);
      else end(options[chosen].answer);
    };
    query.oninput();
    query.select();
  });
}

/** Resolves to the number of parts to split a bucket into. */
export async function askParts(bucket) {
  const parts = make("input", { id: "parts", type: "number", min: 2, max: Math.min(20, bucket.count), value: 2, required: true });
  const body = [
    make("label", {}, "Parts", parts),
    make("p", { className: "soft" }, "Images that look alike stay together. To choose yourself, select some and split them off."),
  ];
  const wire = (end) => {
    $("#yes").onclick = () => parts.reportValidity() && end(true);
    parts.onkeydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();
      $("#yes").click();
    };
    parts.select();
  };
  return (await ask(`Split ${bucket.displayName}`, body, "Split", { focus: "#parts", wire })) && parts.valueAsNumber;
}

/** Resolves to true to apply, or to the key of a bucket with a problem. `overlaps` is a promise, or null if no class is known. */
export function confirmApply({ plan, problems, isPending }, buckets, overlaps) {
  const items = plan.map(([key, text]) => {
    const { drift, verdict } = buckets.get(key);
    return make("li", {}, text, drift && verdict === "learn" && make("small", { className: "warn" }, `Possible drift. ${drift}`));
  });
  const status = overlaps && make("p", { className: "soft" }, "Working out what this would take from the known classes…");
  overlaps?.then((shares) => {
    for (const [key, parts] of Object.entries(shares)) {
      const text = parts.map(({ title, share }) => `${formatPercent(share)} of ${title}`).join(", ");
      const className = parts[0]?.share >= 0.1 ? "warn" : "";
      items[plan.findIndex(([planned]) => planned === key)]?.append(make("small", { className }, `Takes ${text || "nothing from the known classes"}`));
    }
    status.remove();
  }, (error) => (status.textContent = `No preview: ${error.message}`));
  const buttons = problems.map(([key]) => make("button", { hidden: !key }, "Show"));
  const body = [
    ...problems.map(([, text], at) => make("p", { className: "warning" }, make("span", {}, text), buttons[at])),
    make("ul", {}, ...items, isPending && make("li", {}, "Put the batch's other images in the pool")),
    status,
    make("p", { className: "soft" }, "This is one change to the learner. History can undo it."),
  ];
  const wire = (end) => buttons.forEach((button, at) => (button.onclick = () => end(problems[at][0])));
  return ask("Apply to the learner", body, problems.length ? null : "Apply", { wire });
}

/** Resolves to true to regroup, and so discard the work on the present groups. */
export function confirmRegroup({ steps, hasWork, tableBackup }) {
  const body = [
    hasWork && make("p", { className: "warning" }, "The draft belongs to the groups as they are, and would be discarded. Undo cannot bring it back."),
    hasWork && make("ul", {}, ...steps.map((what) => make("li", {}, what))),
    tableBackup && make("p", { className: "warning" }, `The edits to discovery.csv would no longer count. That table would be kept as ${tableBackup}.`),
  ];
  return ask("Discard your work, and group anew?", body, "Discard and regroup", { focus: "#no" });
}

/** Resolves to true to undo the learner's last change, or to "redo" to redo the one that was undone. */
export function showHistory({ steps, history, changeToRedo }) {
  const redo = make("button", {}, "Redo");
  const list = (items, whenEmpty) => (items.length ? make("ul", {}, ...items.reverse()) : make("p", { className: "soft" }, whenEmpty));
  const body = [
    make("h3", {}, "The draft, not applied yet"),
    list(steps.map((what) => make("li", {}, what)), "No steps."),
    make("h3", {}, "Changes to the learner"),
    changeToRedo && make("p", { className: "warning" }, make("span", {}, `Undone: ${changeToRedo}`), redo),
    list(history.map(({ what, time }) => make("li", {}, what, make("small", {}, new Date(time).toLocaleString()))), "None that can be undone."),
  ];
  const wire = (end) => (redo.onclick = () => end("redo"));
  return ask("History", body, history.length ? "Undo the learner's last change…" : null, { focus: "#no", wire });
}

/** Names the learner's last change, and resolves to true to undo it. */
export function confirmUndo({ history, undoWarning }) {
  const { what, time } = history.at(-1);
  const body = [
    make("ul", {}, make("li", {}, what, make("small", {}, new Date(time).toLocaleString()))),
    make("p", { className: undoWarning ? "warning" : "" }, undoWarning ?? "The discovery comes back as it was before that."),
    make("p", { className: "soft" }, "History can redo it, until you take another step or stop the server."),
  ];
  return ask("Undo this change to the learner?", body, "Undo it", { focus: "#no" });
}

const KEYS = [
  ["Click, Shift, Ctrl", "Select one, a range, one more"],
  ["Drag", "Select a rectangle; or carry the selection to the list"],
  ["Arrows, Space", "Move, and select; with Shift, a range"],
  ["Ctrl+A, I, Esc", "Select all, the others, none"],
  ["Enter", "See the image large"],
  ["[ and ]", "The group before, the next group"],
  ["N", "Name the group, or the selection as a new class"],
  ["M", "Move the selection, or merge the whole group"],
  ["S", "Split off the selection, or split automatically"],
  ["R or Delete, J, B", "Remove the selection, junk it, put it back"],
  ["L, W, X", "Learn the group, let it wait, reject it"],
  ["− and +", "Group the batch coarser, finer"],
  ["Ctrl+Z, Ctrl+Shift+Z", "Undo, redo"],
  ["Ctrl+Enter", "Apply"],
];

export function showKeys() {
  const cells = KEYS.flatMap(([keys, does]) => [make("span", {}, make("kbd", {}, keys)), make("span", {}, does)]);
  return ask("Keys", [make("div", { className: "keys" }, ...cells)]);
}

/** Blocks the page with a progress dialog until the promise settles. */
export async function whileWorking(text, promise) {
  const dialog = $("#working");
  dialog.firstChild.textContent = text;
  dialog.oncancel = (event) => event.preventDefault();
  dialog.showModal();
  try {
    return await promise;
  } finally {
    dialog.close();
  }
}
