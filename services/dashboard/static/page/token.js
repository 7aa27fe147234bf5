// The server's token. It lives in sessionStorage, so that it does not outlast the browser's tabs. A new tab
// gets it from one that is open, over a channel that only this origin can use.

const KEY = "paceline-token";
const ANSWER_MS = 400;
const otherTabs = new BroadcastChannel(KEY);
const dialog = document.getElementById("sign-in");
const forget = document.getElementById("forget");
const [input, refusal] = [dialog.querySelector("input"), dialog.querySelector(".notice")];
let asking = null;

export const storedToken = () => sessionStorage.getItem(KEY);

function keep(token) {
  sessionStorage.setItem(KEY, token);
  forget.hidden = false;
  asking?.resolve();
  asking = null;
  dialog.close();
}

function keepAndShare(token) {
  keep(token);
  otherTabs.postMessage({ token });
}

function drop() {
  sessionStorage.removeItem(KEY);
  location.reload();
}

// All requests that were refused wait for one answer.
export function askForToken(refused) {
  if (asking || storedToken() !== refused) return asking?.promise;
  sessionStorage.removeItem(KEY);
  forget.hidden = true;
  refusal.hidden = refused === null;
  asking = Promise.withResolvers();
  otherTabs.postMessage({ refused });
  setTimeout(() => asking && !dialog.open && dialog.showModal(), ANSWER_MS);
  return asking.promise;
}

// The link that the server prints ends in "#token=...". It leaves the address bar and the history at once.
export function takeTokenFromLink() {
  const [, token] = location.hash.match(/^#token=([\w-]+)$/) ?? [];
  if (!token) return;
  history.replaceState(null, "", "#/");
  keepAndShare(token);
}

otherTabs.addEventListener("message", ({ data }) => {
  if (data.forget) drop();
  else if (data.token) asking && keep(data.token);
  else if (storedToken() && storedToken() !== data.refused) otherTabs.postMessage({ token: storedToken() });
});
dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  keepAndShare(input.value.trim());
  input.value = "";
});
// Nothing works without it, so Escape must not leave an empty page.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());
forget.hidden = storedToken() === null;
forget.addEventListener("click", () => {
  otherTabs.postMessage({ forget: true });
  drop();
});
