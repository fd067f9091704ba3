// Without this script the page shows every tree, one below another.
const controls = document.querySelector("#controls");
const trees = [...document.querySelectorAll(".shown")];
const radios = [...document.querySelectorAll(".chips input")];

function update() {
  const { changed, forks, run, count } = controls.elements;
  const passes = ({ dataset }) =>
    (!changed.checked || "changed" in dataset) &&
    (!forks.checked || "fork" in dataset) &&
    (!run?.value || run.value === dataset.run);
  const passing = radios.filter((_, index) => passes(trees[index]));
  const chosen = passing.find((radio) => radio.checked) ?? passing[0];
  radios.forEach((radio, index) => {
    radio.parentElement.hidden = !passing.includes(radio);
    radio.checked = radio === chosen;
    trees[index].hidden = radio !== chosen;
  });
  count.value = `${passing.length} of ${trees.length} trees, each with its step and its outcomes`;
}

// Of all the cited lines, lights only those of the reference that is pointed at or has the focus.
function light({ target }) {
  for (const line of document.querySelectorAll(".lit")) line.classList.remove("lit");
  const reference = target.closest("[data-cites]");
  if (!reference) return;
  const cited = reference.dataset.cites.split(" ");
  for (const part of [reference.closest(".tree").querySelector(".prefix"), reference.closest(".branch")]) {
    for (const line of part?.querySelectorAll("[data-line]") ?? []) {
      line.classList.toggle("lit", cited.includes(line.dataset.line));
    }
  }
}

if (controls) {
  controls.hidden = false;
  controls.addEventListener("change", update);
  controls.addEventListener("submit", (event) => event.preventDefault());
  for (const name of ["pointerover", "focusin"]) document.body.addEventListener(name, light);
  update();
}
