// What was typed outlasts a reload and a refused key. It ends with the tab, or when the console is locked.

const PREFIX = "lasttoken draft ";

export const draft = (name) => JSON.parse(sessionStorage.getItem(PREFIX + name));

export function keepDraft(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    // It is larger than the browser stores.
  }
}
