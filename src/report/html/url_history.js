// Stores the selected row in the URL's fragment, and earlier selections in the browser's history.

const NAVIGATION_KEY = /^(Arrow.*|Page.*|Home|End|j|k)$/;
const HISTORY_DEBOUNCE_MS = 150;

export class UrlHistory {
  /** @param {(hash: string) => void} onNavigate  called after a link, Back, Forward or a typed URL */
  constructor(onNavigate) {
    /** Consecutive arrow keys, or a held key, produce a single history entry. */
    this.isNavigationKey = false;
    this.isCoalescing = false;
    /** The fragment to write after a debounce delay, because browsers rate-limit history updates. */
    this.pendingHash = "";
    this.timer = 0;
    /** While the page loads, its selection replaces the initial history entry. */
    this.isLoading = true;
    addEventListener(
      "keydown",
      (event) => (this.isNavigationKey = event.repeat || NAVIGATION_KEY.test(event.key)),
      true,
    );
    addEventListener("pointerdown", () => (this.isNavigationKey = false), true);
    addEventListener("click", () => this.flush(), true);
    addEventListener("hashchange", ({ newURL }) => {
      this.pendingHash = "";
      this.isNavigationKey = this.isCoalescing = false;
      onNavigate(new URL(newURL).hash);
    });
  }

  /** @param {number} row */
  show(row) {
    const hash = `#${row}`;
    if (hash === (this.pendingHash || location.hash)) return;
    if (this.isNavigationKey && this.isCoalescing) {
      this.pendingHash = hash;
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.flush(), HISTORY_DEBOUNCE_MS);
    } else {
      this.flush();
      history[this.isLoading ? "replaceState" : "pushState"](null, "", hash);
      this.isCoalescing = this.isNavigationKey;
    }
  }

  flush() {
    if (this.pendingHash) history.replaceState(null, "", this.pendingHash);
    this.pendingHash = "";
  }
}
