/** What outlives a reload. It is kept for this browser tab only, so it goes when the tab is closed. */

const PREFIX = "phalanx-playground-1:";  // the number changes with the shape of what is kept

export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** False if the browser has no room for it, or forbids storing. */
export function store(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
