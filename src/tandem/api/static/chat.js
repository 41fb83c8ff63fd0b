// The chat. The log and each request's history are both made from `turns`, so the model gets what the page shows.
import { copyButton, drawAnswer } from "./answer.js";
import { $, element } from "./dom.js";
import { Problem, call, events, explained } from "./server.js";
import { deleteImage, deleteOldImages, load, loadImage, save, saveImage } from "./storage.js";

const REDRAW_MS = 80, RELOADED = "Stopped by a reload";

const saved = load("chat", { turns: [], text: "", images: [], thinking: "" });
let turns = saved.turns;  // { text, images, reasoning, content, note, failed, open }
let attached = saved.images;
let running = null;
// "open", then "leaving" once a reload has begun, then "closed".
let tabState = "open";
const imageUrls = new Map();

function remember() {
  const draft = { text: $("message").value, images: attached, thinking: $("thinking").value };
  const kept = save("chat", { turns, ...draft, inUse: tabState !== "closed" });
  if (!kept) showProblem("The browser cannot store this chat, so a reload will lose it");
}

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

const picture = name => Object.assign(element("img"), { src: imageUrls.get(name), alt: "Attached image" });

function showAttached(names) {
  attached = names;
  $("attached").replaceChildren(...names.map(name => Object.assign(element("button", "", picture(name)), {
    type: "button",
    title: "Remove this image",
    onclick: () => { deleteImage(name); showAttached(names.filter(other => other !== name)); },
  })));
  remember();
}

// Adds a turn to the log, and returns functions that redraw its answer and take it out again.
function show(turn) {
  const thought = element("div", "thought"), answer = element("div", "text"), footer = element("small");
  const thinking = Object.assign(element("details", "", element("summary", "", "Thinking"), thought), { open: true });
  const raw = Object.assign(element("button", "", "Raw"), { type: "button", ariaPressed: "false" });
  const copy = copyButton("Copy answer", () => turn.content);
  const articles = [element("article", "user", ...turn.images.map(picture), element("div", "text", turn.text)),
    element("article", "assistant", thinking, answer, element("footer", "", footer, raw, copy))];
  const log = $("log");
  const redraw = () => {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    thinking.hidden = !turn.reasoning;
    thought.textContent = turn.reasoning;
    drawAnswer(answer, turn.content, raw.ariaPressed === "true");
    raw.hidden = copy.hidden = !turn.content;
    footer.textContent = turn.note;
    footer.className = turn.failed ? "error" : "";
    if (atEnd) log.scrollTop = log.scrollHeight;
  };
  raw.onclick = () => {
    raw.ariaPressed = String(raw.ariaPressed !== "true");
    redraw();
  };
  log.append(...articles);
  redraw();
  log.scrollTop = log.scrollHeight;
  return { redraw, remove: () => articles.forEach(article => article.remove()) };
}

function messagesOf(turn) {
  const parts = turn.images.map(name => ({ type: "image_url", image_url: { url: imageUrls.get(name) } }));
  const question = { role: "user", content: parts.length ? [...parts, { type: "text", text: turn.text }] : turn.text };
  return turn.open ? [question] : [question, { role: "assistant", content: turn.content, reasoning: turn.reasoning || undefined }];
}

function figures(usage, seconds, finish) {
  const parts = [`${usage.completion_tokens} tokens`], cached = usage.prompt_tokens_details?.cached_tokens;
  if (usage.completion_tokens > 1 && seconds > 0.01) parts.push(`${((usage.completion_tokens - 1) / seconds).toFixed(1)} tok/s`);
  if (cached) parts.push(`${cached} of ${usage.prompt_tokens} prompt tokens cached`);
  if (finish === "length") parts.push("cut off at the token limit");
  return parts.join(" · ");
}

// Ends a turn early. One with no answer at all goes back to the draft, and false is returned.
function interrupt(turn, note, failed) {
  Object.assign(turn, { note, failed, open: false });
  if (turn.content || turn.reasoning) return true;
  turns = turns.filter(other => other !== turn);
  $("message").value = [turn.text, $("message").value].filter(Boolean).join("\n\n");
  showAttached([...turn.images, ...attached]);
  if (failed) showProblem(note);
  return false;
}

// A reload cuts the stream with the same error as a broken connection.
function ending(error) {
  if (error.name === "AbortError") return { note: "Stopped", failed: false };
  if (tabState !== "open") return { note: RELOADED, failed: false };
  return { note: explained(error, "The connection to the server broke"), failed: true };
}

async function ask(turn) {
  const body = { messages: turns.flatMap(messagesOf), stream: true, stream_options: { include_usage: true } };
  if ($("thinking").value) body.chat_template_kwargs = { enable_thinking: $("thinking").value === "on" };
  const view = show(turn);
  let first = 0, usage = null, finish = null, due = null;
  running = new AbortController();
  tabState = "open";  // A reload can be cancelled.
  $("send").textContent = "Stop";
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: running.signal });
    for await (const chunk of events(response)) {
      const choice = chunk.choices?.[0], delta = choice?.delta ?? {};
      usage = chunk.usage ?? usage;
      finish = choice?.finish_reason ?? finish;
      if (!delta.reasoning && !delta.content) continue;
      first ||= performance.now();
      turn.reasoning += delta.reasoning ?? "";
      turn.content += delta.content ?? "";
      turn.note = "";
      due ??= setTimeout(() => { due = null; view.redraw(); }, REDRAW_MS);
    }
    if (!finish) throw new Problem("The stream ended before the answer did");
    Object.assign(turn, { open: false, note: usage ? figures(usage, first && (performance.now() - first) / 1000, finish) : "" });
  } catch (error) {
    const { note, failed } = ending(error);
    if (turns.includes(turn) && !interrupt(turn, note, failed)) view.remove();
  }
  view.redraw();
  remember();
  running = null;
  $("send").textContent = "Send";
}

function attach(files) {
  showProblem("");
  for (const file of files) {
    if (!file.type.startsWith("image/")) {
      showProblem(`${file.name} is not an image`);
      continue;
    }
    const reader = new FileReader();
    reader.onerror = () => showProblem(`${file.name} could not be read`);
    reader.onload = async () => {
      const name = await saveImage(reader.result);
      imageUrls.set(name, reader.result);
      showAttached([...attached, name]);
    };
    reader.readAsDataURL(file);
  }
}

$("message").value ||= saved.text;
$("thinking").value = saved.thinking;

// Loads stored images, and returns their names in this tab. A chat that is still in use was duplicated from another
// tab. This tab then stores its own copies of the images, because either tab may delete the ones that it has.
async function restoreImages(names) {
  const restoredNames = [];
  for (const name of names) {
    const url = await loadImage(name);
    if (!url) {
      showProblem("Some of this chat's images are no longer stored, and were left out");
      continue;
    }
    const ownName = saved.inUse ? await saveImage(url) : name;
    imageUrls.set(ownName, url);
    restoredNames.push(ownName);
  }
  return restoredNames;
}

async function restore() {
  for (const turn of turns) turn.images = await restoreImages(turn.images);
  showAttached(await restoreImages(attached));
  deleteOldImages();
  for (const turn of turns) if (!turn.open || interrupt(turn, RELOADED, false)) show(turn);
  remember();
}

const restored = restore();

$("form").onsubmit = async event => {
  event.preventDefault();
  await restored;
  if (running) return running.abort();
  const turn = { text: $("message").value, images: attached, reasoning: "", content: "", note: "Waiting…", open: true };
  if (!turn.text.trim() && !turn.images.length) return;
  turns.push(turn);
  $("message").value = "";
  showProblem("");
  showAttached([]);
  ask(turn);
};
$("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("form").requestSubmit();
};
// The first click turns Send into Stop, so the second click of a double click must do nothing.
$("send").onclick = event => {
  if (event.detail > 1) event.preventDefault();
};
addEventListener("keydown", event => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
$("message").oninput = () => {
  showProblem("");
  remember();
};
$("thinking").onchange = remember;
addEventListener("serverrecovered", () => showProblem(""));
for (const [name, state] of Object.entries({ beforeunload: "leaving", pagehide: "closed", pageshow: "open" })) {
  addEventListener(name, () => {
    tabState = state;
    remember();
  });
}
$("message").onpaste = event => attach(event.clipboardData.files);
document.addEventListener("dragover", event => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", event => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
$("attach").onclick = () => $("files").click();
$("files").onchange = () => { attach([...$("files").files]); $("files").value = ""; };
$("clear").onclick = () => {
  turns = [];
  running?.abort();
  for (const name of imageUrls.keys()) deleteImage(name);
  imageUrls.clear();
  showProblem("");
  showAttached([]);
  $("log").replaceChildren();
};
