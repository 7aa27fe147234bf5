// Light, dark, or as the system has it.

const KEY = "paceline-theme";
const choice = document.getElementById("theme");
const apply = () => (document.documentElement.style.colorScheme = choice.value);

choice.value = localStorage.getItem(KEY) ?? "";
choice.addEventListener("change", () => {
  localStorage.setItem(KEY, choice.value);
  apply();
});
apply();
