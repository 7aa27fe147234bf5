// Requests to /v1/jobs.

import { searchOf } from "./route.js";
import { askForToken, storedToken } from "./token.js";

const PATIENCE_MS = 20_000;

export class Unreachable extends Error {}
export class Refusal extends Error {}

async function request(method, path, { query = {}, body, read = (reply) => reply.json() }) {
  const url = ["v1/jobs", ...path.map(encodeURIComponent)].join("/") + searchOf(query);
  for (;;) {
    const token = storedToken();
    const headers = {
      ...(token && { Authorization: `Bearer ${token}` }),
      ...(body && { "Content-Type": "application/json" }),
    };
    let reply, content;
    try {
      const signal = AbortSignal.timeout(PATIENCE_MS);
      reply = await fetch(url, { method, headers, body: body && JSON.stringify(body), signal });
      content = await (reply.ok ? read(reply) : reply.json());
    } catch {
      // A proxy answers with a page of its own when the server is gone.
      const isFromServer = reply && !reply.ok && reply.status < 502;
      if (!isFromServer) throw new Unreachable("the server is unreachable");
    }
    if (reply.ok) return content;
    if (reply.status !== 401) throw new Refusal(content?.detail ?? `HTTP ${reply.status}`);
    await askForToken(token);
  }
}

export const get = (path, query) => request("GET", path, { query });
export const post = (path, query, body) => request("POST", path, { query, body });
export const getBlob = (path) => request("GET", path, { read: (reply) => reply.blob() });
