// Helps to build and word the page. Text only ever enters it as text nodes, and never as HTML.

export const $ = (selector) => document.querySelector(selector);

/** Creates an element. Children that are false or empty are left out. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export const formatNumber = (count) => count.toLocaleString("en");
export const formatCount = (count, noun = "image") => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatPercent = (share) => (share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
export const isGroup = (bucket) => ["proposal", "made", "watch"].includes(bucket.kind);

let timer;

/** Shows a brief message. An error stays until it is clicked or another message comes. */
export function toast(text, isError = false) {
  const box = $("#toast");
  const hide = () => (box.hidden = true);
  Object.assign(box, { textContent: text, hidden: false, className: isError ? "error" : "", onclick: hide });
  clearTimeout(timer);
  if (!isError) timer = setTimeout(hide, 3000);
}
