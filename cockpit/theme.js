// Follows the light or dark style that is chosen in Cockpit's session menu.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function apply() {
    const style = localStorage.getItem("shell:style") ?? "auto";
    document.documentElement.classList.toggle("dark", style === "dark" || (style === "auto" && prefersDark.matches));
}

addEventListener("storage", apply);
prefersDark.addEventListener("change", apply);
apply();
