// The server's token. It lives in this tab's sessionStorage, and leaves it only in a header.

const KEY = "paceline-token";
const dialog = document.getElementById("sign-in");
const forget = document.getElementById("forget");
const [input, refusal] = [dialog.querySelector("input"), dialog.querySelector(".notice")];
let asking = null;

export const storedToken = () => sessionStorage.getItem(KEY);

// All requests that were refused wait for one answer.
export function askForToken(refused) {
  if (asking || storedToken() !== refused) return asking;
  sessionStorage.removeItem(KEY);
  forget.hidden = true;
  refusal.hidden = refused === null;
  dialog.showModal();
  asking = new Promise((resolve) => {
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, input.value.trim());
      [input.value, forget.hidden, asking] = ["", false, null];
      dialog.close();
      resolve();
    };
  });
  return asking;
}

// The link that the server prints ends in "#token=...". It leaves the address bar and the history at once.
export function takeTokenFromLink() {
  const [, token] = location.hash.match(/^#token=([\w-]+)$/) ?? [];
  if (!token) return;
  sessionStorage.setItem(KEY, token);
  history.replaceState(null, "", "#/");
  forget.hidden = false;
  if (asking) location.reload(); // It was pasted into a tab that waits for the token.
}

// Nothing works without it, so Escape must not leave an empty page.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());
forget.hidden = storedToken() === null;
forget.addEventListener("click", () => {
  sessionStorage.removeItem(KEY);
  location.reload();
});
