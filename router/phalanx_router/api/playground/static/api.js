/** Requests to the server. Paths are relative, so that the page also works under a proxy's prefix. */

import { currentKey } from "./key.js";

const PATIENCE_MS = 15000;  // longer than a health check may wait for a busy shard

/**
 * `x-api-key` goes along even when it is empty, since the server then does not bring up the browser's sign-in box.
 * It also leaves `Authorization` to a proxy that has a login of its own.
 */
const request = (path, { headers, ...options }) => (
  fetch(path, { ...options, cache: "no-store", headers: { ...headers, "x-api-key": currentKey() } }));

export const get = path => request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

export async function* chunksOf(path, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await request(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) {
    const reply = await response.json().catch(() => null);
    throw new Error(`${reply?.error?.message ?? "the request was refused"} (HTTP ${response.status})`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "", isComplete = false;
  for (let read; !(read = await reader.read()).done;) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (isComplete ||= line === "data: [DONE]") continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  if (!isComplete) throw new Error("the connection closed before the answer ended");
}
