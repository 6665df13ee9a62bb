// The server holds all state. Users' text enters the page only as text nodes.
const CANNOT_SCORE = "cannot score";
const GRID_KEYS = [..."12345qwertasdfgzxcvb"];

const getElement = (id) => document.getElementById(id);
const scheme = await (await fetch("scheme")).json();
const mediaByPosition = new Map();
const actionsByKey = new Map();
let rater = new URLSearchParams(location.hash.slice(1)).get("rater") ?? sessionStorage.getItem("rater");
let isBusy = false;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createButton(key, action, ...children) {
  if (action) actionsByKey.set(key.toLowerCase(), action);
  // The second click of a double click would answer for the next clip.
  const properties = { onclick: (event) => event.detail > 1 || action(), disabled: !action };
  return createElement("button", properties, createElement("kbd", {}, key), ...children);
}

function showError(message) {
  Object.assign(getElement("error"), { textContent: message, hidden: !message });
}

function askName(question, suggestions = []) {
  const dialog = getElement("prompt");
  getElement("question").textContent = question;
  getElement("names").replaceChildren(...suggestions.map((value) => createElement("option", { value })));
  getElement("name").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? getElement("name").value : null);
  });
}

// Keys are ignored until the server has the answer on disk, so none applies to an unseen clip.
async function sendRequest(action, entries = []) {
  if (isBusy) return false;
  isBusy = true;
  try {
    const options = { method: "POST", headers: { "Content-Type": "application/json" } };
    const url = `${action}?${new URLSearchParams({ rater })}`;
    const response = await fetch(url, { ...options, body: JSON.stringify(entries) });
    const state = await response.json();
    if (!response.ok) throw new Error(state.error);
    showError("");
    renderState(state);
    return true;
  } catch (error) {
    const reason = error.name === "Error" ? error.message : "is mien label still running at this address?";
    showError(`Not saved: ${reason}`);
    return false;
  } finally {
    isBusy = false;
  }
}

function preloadMedia(queue) {
  for (const [position, element] of mediaByPosition) {
    if (queue.some((question) => question.position === position)) continue;
    element.removeAttribute("src");
    element.load?.(); // releases the decoder
    mediaByPosition.delete(position);
  }
  for (const { position, isClip } of queue) {
    const src = `media/${position}?${new URLSearchParams({ rater })}`;
    const properties = isClip ? { muted: true, loop: true, preload: "auto", src } : { alt: "", src };
    if (!mediaByPosition.has(position)) {
      mediaByPosition.set(position, createElement(isClip ? "video" : "img", properties));
    }
  }
}

function renderState(state) {
  getElement("rater").textContent = rater = state.rater;
  sessionStorage.setItem("rater", rater);
  history.replaceState(null, "", location.pathname); // a copied address must not carry the name
  Object.assign(getElement("bar"), { max: state.total, value: state.done });
  getElement("count").textContent = `${state.done} of ${state.total}`;
  document.querySelector("main").hidden = !state.queue.length;
  getElement("finished").hidden = state.queue.length > 0;
  actionsByKey.clear();
  preloadMedia(state.queue);
  const buttons = !state.queue.length ? [] : scheme.isReview ? renderGrid(state) : renderQuestion(state);
  getElement("actions").replaceChildren(...buttons, createButton("u", () => sendRequest("undo"), "undo"));
}

function renderQuestion({ queue: [question], animals }) {
  const { position, answers } = question;
  const media = mediaByPosition.get(position);
  if (!media.isConnected) {
    getElement("stage").replaceChildren(media);
    const reportError = () => media.isConnected && media.src && showError("This file cannot be shown; press x.");
    media.onerror = reportError;
    if (media.error) reportError();
    media.play?.().catch(() => {}); // rejected when the rater moves on first
  }
  const currentItem = scheme.items.find((item) => !Object.hasOwn(answers, item.name));
  const sendAnswer = (item, value) => sendRequest("answers", [{ position, item, value }]);
  const sections = scheme.items.map((item) => {
    const isCurrent = item === currentItem;
    const controls = item.choices.map(({ key, value, description }) => {
      const text = [value === key ? "" : value, description].filter(Boolean).join(": ");
      const button = createButton(key, isCurrent ? () => sendAnswer(item.name, value) : null, text);
      button.classList.toggle("chosen", answers[item.name] === value);
      return button;
    });
    if (item.is_slider) {
      const range = { min: item.choices[0].value, max: item.choices.at(-1).value, step: 0.01 };
      const onpointerup = (event) => isCurrent && sendAnswer(item.name, event.target.value);
      controls.unshift(createElement("input", { type: "range", ...range, disabled: !isCurrent, tabIndex: -1, onpointerup }));
    }
    const heading = [createElement("h2", {}, item.name), createElement("p", {}, item.description)];
    return createElement("section", { className: isCurrent ? "current" : "" }, ...heading, ...controls);
  });
  getElement("panel").replaceChildren(...sections);
  if (!currentItem) getElement("panel").prepend(createElement("p", {}, "This clip is scored. Press n to name its animal."));
  getElement("panel").querySelector(".current")?.scrollIntoView({ block: "nearest" });
  const nameAnimal = async () => {
    const name = await askName("This animal is", animals);
    if (name) sendAnswer("animal", name);
  };
  return [
    createButton("x", currentItem && (() => sendAnswer(currentItem.name, CANNOT_SCORE)), CANNOT_SCORE),
    createButton("n", nameAnimal, question.animal ? `animal: ${question.animal}` : "name the animal"),
  ];
}

function renderGrid({ queue }) {
  const tiles = queue.slice(0, GRID_KEYS.length).map(({ position }, index) => {
    const toggleTile = () => (tile.ariaPressed = String(tile.ariaPressed !== "true"));
    const tile = createButton(GRID_KEYS[index], toggleTile, mediaByPosition.get(position));
    return tile;
  });
  getElement("stage").className = "grid";
  getElement("stage").replaceChildren(...tiles);
  const getValue = (tile) => (tile.ariaPressed === "true" ? "rejected" : "accepted");
  const createEntry = (tile, index) => ({ position: queue[index].position, item: "box", value: getValue(tile) });
  const submitReview = () => sendRequest("answers", tiles.map(createEntry));
  return [createButton("Enter", submitReview, "reject the marked boxes, and accept the rest")];
}

document.addEventListener("keydown", (event) => {
  if (getElement("prompt").open || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = actionsByKey.get(event.key === "Backspace" ? "u" : event.key.toLowerCase());
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action();
});

while (!(rater && (await sendRequest("state")))) rater = await askName("Your name");
