// Light, dark, or as the system has it.

const KEY = "paceline-theme";
const choice = document.getElementById("theme");

function apply() {
  document.documentElement.style.colorScheme = choice.value;
  dispatchEvent(new Event("themechange")); // A canvas does not follow the style sheet.
}

choice.value = localStorage.getItem(KEY) ?? "";
choice.addEventListener("change", () => {
  localStorage.setItem(KEY, choice.value);
  apply();
});
apply();
