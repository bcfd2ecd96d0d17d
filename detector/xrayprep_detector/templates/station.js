// Sends one part's images, and shows the page that the station answers with.
const byId = (id) => document.getElementById(id);
let latest = 0;

function notice(kind, title, text) {
  const [box, heading, line] = ["div", "b", "p"].map((tag) => document.createElement(tag));
  box.className = `verdict ${kind}`;
  heading.textContent = title;
  line.textContent = text;
  box.append(heading, line);
  return box;
}

async function answerTo(form) {
  // A relative address would take along a password that the page's own address had.
  const address = location.origin + location.pathname;
  const response = await fetch(address, { method: "POST", body: form, headers: { Accept: "text/html" } });
  const text = await response.text();
  if (!response.ok) return notice("undecided", "No verdict", text);
  return new DOMParser().parseFromString(text, "text/html").querySelector(".part");
}

async function inspect(files) {
  if (!files.length) return;
  const mine = ++latest;
  const form = new FormData();
  form.append("part", byId("part").value);
  for (const file of files) form.append("images", file);
  // Neither the last part's name nor its verdict may be taken for this one's.
  byId("upload").reset();
  byId("part").focus(); // For the next barcode.
  byId("print").hidden = true;
  byId("answer").replaceChildren(notice("unjudged", "Inspecting", files.map((file) => file.name).join(", ")));
  const answer = await answerTo(form).catch(() =>
    notice("undecided", "No verdict", "The station did not answer, or a file could not be read."),
  );
  if (mine !== latest) return;
  byId("answer").replaceChildren(answer);
  byId("print").hidden = !answer.matches(".part");
}

byId("images").addEventListener("change", (event) => inspect([...event.target.files]));
// A barcode reader ends the part's name with Enter.
byId("upload").addEventListener("submit", (event) => event.preventDefault());
byId("print").addEventListener("click", () => print());
for (const kind of ["dragover", "dragleave", "drop"]) {
  addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") inspect([...event.dataTransfer.files]);
  });
}
