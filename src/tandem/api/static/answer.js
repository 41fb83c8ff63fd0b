// Draws an answer as Markdown or as the raw text, and copies the answer or one of its code blocks.
import { element } from "./dom.js";

const COPIED_MS = 1500;
// HTML stays text. An image in an answer stays a link, so that a model cannot make the browser fetch anything.
const markdown = markdownit({ html: false, breaks: true }).disable("image");

// Returns whether a run of `*` or `_` belongs to code that has no backticks: 2*3*4, src/*.py or __init__.py.
function isCode(before, run, after) {
  if (run[0] === "_") return true;  // Models write emphasis with stars.
  if (/[\w)\]]/.test(before) && /[\w(]/.test(after)) return true;
  return run === "*" ? before === "/" || after === "/" : before === "/" && after === "/";
}

markdown.inline.ruler.before("emphasis", "code_punctuation", (state, silent) => {
  const { src, pos } = state;
  if (src[pos] !== "*" && src[pos] !== "_") return false;
  let end = pos;
  while (end < state.posMax && src[end] === src[pos]) end++;
  const run = src.slice(pos, end);
  if (!isCode(src.charAt(pos - 1), run, src.charAt(end))) return false;
  if (!silent) state.pending += run;
  state.pos = end;
  return true;
});

// navigator.clipboard is missing on a page that comes from another machine over plain HTTP, so this uses the copy event.
function copy(text) {
  const fill = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

// The style sheet writes the button's caption, so that the caption is never part of selected text.
export function copyButton(label, getText) {
  const button = Object.assign(element("button", "copy"), { type: "button", ariaLabel: label });
  button.onclick = () => {
    button.classList.toggle("copied", copy(getText()));
    setTimeout(() => button.classList.remove("copied"), COPIED_MS);
  };
  return button;
}

function rendered(text) {
  const root = element("div");
  root.innerHTML = markdown.render(text);
  for (const link of root.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  for (const block of root.querySelectorAll("pre")) {
    const frame = element("div", "code", copyButton("Copy code", () => block.textContent));
    block.replaceWith(frame);
    frame.append(block);
  }
  return [...root.children];
}

// Replaces only the blocks that changed, so that a selection or a click in an earlier block outlasts streaming.
export function drawAnswer(container, text, raw) {
  const blocks = raw ? [element("div", "raw", text)] : rendered(text);
  const old = [...container.children];
  blocks.forEach((block, index) => {
    if (!old[index]) container.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  });
  for (const block of old.slice(blocks.length)) block.remove();
}
