// The server's figures, from /status once a second.
import { $, element } from "./dom.js";
import { health, isDown } from "./health.js";
import { call, explained, keyWasRefused, showKeyBox } from "./server.js";

const ENDINGS = { stop: "done", length: "cut off", abort: "stopped", error: "failed" };
let last = null, speeds = [], answeredAt = null, tone = null;

const count = value => Math.round(value).toLocaleString("en-US");
const bytes = size => size >= 2 ** 30 ? `${(size / 2 ** 30).toFixed(1)} GiB` : `${Math.round(size / 2 ** 20)} MiB`;
const percent = (part, whole) => whole ? `${(100 * part / whole).toFixed(0)}%` : "–";
const span = seconds => seconds < 120 ? `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`
  : seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
const note = (...parts) => element("small", "", parts.filter(Boolean).join(" · "));

function bar(total, strong, soft = 0) {
  const segment = (className, size) => {
    const node = element("div", className);
    node.style.width = `${100 * Math.max(size, 0) / (total || 1)}%`;
    return node;
  };
  return element("div", "bar", segment("weights", strong), segment("pools", soft));
}

function card(rank, replicas) {
  const used = rank.memory_bytes ?? 0, weights = rank.weight_bytes ?? 0, total = rank.card.memory_bytes || used;
  return element("div", "card", element("strong", "", rank.device), ` ${bytes(used)} reserved of ${bytes(total)}`,
    bar(total, weights, used - weights),
    note(replicas.length > 1 && `replica ${rank.replica}`, rank.card.name, `layers ${rank.layers[0]}–${rank.layers.at(-1)}`, `weights ${bytes(weights)}`));
}

// The page counts in `stats` are sums over all replicas. A replica that is down adds nothing to the total that is shown.
function showPool({ stats, replicas }) {
  const tokensOf = some => some.reduce((sum, replica) => sum + replica.kv_cache_tokens, 0);
  const total = tokensOf(replicas.filter(replica => !isDown(replica))), page = tokensOf(replicas) / (stats.pages_total || 1);
  const used = stats.pages_used * page, cached = stats.pages_cached * page;
  $("pool").replaceChildren(element("strong", "", "KV cache"), ` ${count(used)} of ${count(total)} tokens in use`,
    bar(total, used, cached), note(`${count(cached)} more hold earlier prompts`));
}

function replicaLine(replica, index) {
  const text = [`Replica ${index}: ${replica.state}`, replica.trouble].filter(Boolean).join(". ");
  return element("small", isDown(replica) ? "error" : "", text);
}

function missed({ token, message, messages, role }) {
  const where = message ? `, in message ${message} of ${messages} (${role})` : message === 0 ? ", before the first message" : "";
  return `diverges from the cache at token ${count(token)}${where}`;
}

function request(each) {
  const progress = each.state === "prefill" ? [bar(each.prompt_tokens, each.computed_tokens, each.cached_tokens)] : [];
  return element("div", "request", element("strong", "", ENDINGS[each.state] ?? each.state), ` ${each.path}`, element("span", "", span(each.seconds)),
    ...progress,
    note(`${count(each.prompt_tokens)} in (${count(each.cached_tokens)} cached)`, `${count(each.generated_tokens)} out`,
      `queued ${span(each.queue_seconds)}`, each.first_token_seconds !== null && `first token ${span(each.first_token_seconds)}`,
      each.prefill_rate && `prefill ${count(each.prefill_rate)} tok/s`, each.decode_rate && `decode ${each.decode_rate.toFixed(1)} tok/s`,
      each.draft_tokens && `drafts ${percent(each.accepted_tokens, each.draft_tokens)}`, each.cache_miss && missed(each.cache_miss)));
}

// Only when it has changed, so that a reader's selection lasts.
function showList(id, nodes) {
  if (nodes.map(node => node.textContent).join("") !== $(id).textContent) $(id).replaceChildren(...nodes);
}

function showCounters({ stats, totals, uptime_seconds }) {
  const now = { time: performance.now(), tokens: totals.generated_tokens };
  if (last) {
    const speed = Math.max(0, 1000 * (now.tokens - last.tokens) / (now.time - last.time));
    speeds = [...speeds.slice(-59), speed];
    const top = Math.max(1, ...speeds), start = 60 - speeds.length;
    $("speed").textContent = `${speed.toFixed(1)} tok/s`;
    const points = speeds.map((value, index) => `${start + index},${(19 - 18 * value / top).toFixed(1)}`);
    $("curve").setAttribute("points", points.join(" "));
  }
  last = now;
  $("requests").textContent = `${stats.running} / ${stats.waiting}`;
  $("acceptance").textContent = percent(totals.accepted_tokens, totals.draft_tokens);
  $("hits").textContent = percent(totals.cached_tokens, totals.prompt_tokens);
  $("restarts").textContent = stats.restarts;
  $("restarts").className = stats.restarts ? "error" : "";
  $("uptime").textContent = span(uptime_seconds);
}

function showHealth(now, stale) {
  if (tone === "bad" && now.tone !== "bad") dispatchEvent(new Event("serverrecovered"));
  tone = now.tone;
  $("health").textContent = now.text;
  $("health").className = tone;
  $("figures").classList.toggle("stale", stale);
  $("stale").hidden = !stale || !answeredAt;
  $("stale").textContent = `Stale: these figures are from ${answeredAt?.toLocaleTimeString()}`;
}

async function refresh() {
  try {
    const status = await (await call("status", { signal: AbortSignal.timeout(5000) })).json();
    $("model").textContent = status.served_model_names[0];
    $("attach").hidden = !status.vision;
    showKeyBox(status.requires_key);
    showCounters(status);
    showPool(status);
    showList("cards", status.sleeping ? [] : status.ranks.map(rank => card(rank, status.replicas)));
    const several = status.replicas.length > 1;
    showList("replicas", several ? status.replicas.map(replicaLine) : []);
    showList("running", status.requests.running.map(request));
    showList("recent", status.requests.recent.map(request));
    $("layout").textContent = several ? `${status.replicas.length} replicas. In each: ${status.reason}` : status.reason;
    answeredAt = new Date();
    showHealth(health(status), false);
  } catch (error) {
    last = null;
    showHealth({ text: explained(error, "No answer from the server"), tone: "bad" }, true);
  }
}

(async function poll() {
  if (document.hidden || keyWasRefused()) last = null;
  else await refresh();
  setTimeout(poll, 1000);
})();
