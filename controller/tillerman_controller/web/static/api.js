// The token lasts as long as the tab, and is never sent as a cookie or in a URL.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

export class Problem extends Error {
  constructor(document) {
    super(document.detail);
    this.status = document.status;
    this.code = document.code;
  }
}

export const path = (...parts) => `v1/${parts.map(encodeURIComponent).join("/")}`;

export async function call(method, url, { body, key, seconds = 30 } = {}) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  const signal = AbortSignal.timeout(seconds * 1000);
  const response = await fetch(url, { method, headers, signal, body: body && JSON.stringify(body), cache: "no-store" });
  const document = await response.json();
  if (!response.ok) throw new Problem(document);
  return document;
}

export const get = (url, query) => call("GET", query ? `${url}?${new URLSearchParams(query)}` : url, { seconds: 5 });
