// Every word must occur in a row, and none that starts with a minus.
for (const input of document.querySelectorAll(".filter")) {
  const section = input.closest("details");
  let rows;
  input.addEventListener("input", () => {
    rows ??= [...section.querySelectorAll("tbody tr")].map((row) => [
      row,
      [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase(),
    ]);
    const words = input.value.toLowerCase().split(/\s+/).filter((word) => word && word !== "-");
    let shown = 0;
    for (const [row, text] of rows) {
      row.hidden = !words.every((word) => (word[0] === "-" ? !text.includes(word.slice(1)) : text.includes(word)));
      shown += !row.hidden;
    }
    section.querySelector("output").value = words.length ? `${shown} of ${rows.length} rows` : "";
  });
}
for (const figure of document.querySelectorAll("figure")) {
  figure.addEventListener("click", () => figure.classList.toggle("enlarged"));
}
