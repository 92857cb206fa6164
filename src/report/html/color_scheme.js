// The light or dark theme. Follows the system's setting unless the user overrides it.

const THEME_KEY = "rankdiff-theme";

export class ColorScheme {
  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    this.systemQuery = matchMedia("(prefers-color-scheme: dark)");
    this.systemQuery.onchange = () => this.apply();
    /** @type {string | null} */
    this.preference = null;
    this.withStorage((storage) => (this.preference = storage.getItem(THEME_KEY)));
    this.apply();
  }

  isDark() {
    return this.preference ? this.preference === "dark" : this.systemQuery.matches;
  }

  toggle() {
    const shouldBeDark = !this.isDark(),
      preference = shouldBeDark ? "dark" : "light";
    this.preference = shouldBeDark === this.systemQuery.matches ? null : preference;
    this.withStorage((storage) =>
      this.preference ? storage.setItem(THEME_KEY, preference) : storage.removeItem(THEME_KEY),
    );
    this.apply();
  }

  apply() {
    document.documentElement.classList.toggle("dark", this.isDark());
    this.onChange();
  }

  /** @param {(storage: Storage) => unknown} callback */
  withStorage(callback) {
    try {
      callback(localStorage);
    } catch {
      // A browser may deny storage to a file: URL. The preference then lasts until the page is closed.
    }
  }
}
