// Calls to the server. Every failure becomes a Problem, whose message is meant for people, or an AbortError.
import { $ } from "./dom.js";
import { load, save } from "./storage.js";

export class Problem extends Error {}

export const explained = (error, otherwise) => error instanceof Problem ? error.message : otherwise;

$("key").value = load("key", "");
$("key").oninput = () => save("key", $("key").value);

let refusedKey = null;

// Returns whether the server has refused the key that is in the box now. Asking again would only fill the server's log.
export const keyWasRefused = () => refusedKey === $("key").value;

export function showKeyBox(needed) {
  $("key").hidden = !needed;
}

export async function call(path, options = {}) {
  const typedKey = $("key").value;
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(typedKey.trim().replaceAll("\0", "\ufffd")));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(error => {
    throw error.name === "AbortError" ? error : new Problem("No answer from the server");
  });
  refusedKey = response.status === 401 ? typedKey : null;
  if (response.status === 401) {
    showKeyBox(true);
    throw new Problem(key ? "The API key is wrong" : "Enter the API key");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Problem(body?.error?.message ?? `The server answered ${response.status}`);
  }
  return response;
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await reader.read()).done;) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:") || line.slice(5).trim() === "[DONE]") continue;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Problem(chunk.error.message);
      yield chunk;
    }
  }
}
