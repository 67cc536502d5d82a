// Runs the page's tasks one after another, so that a key typed ahead acts on the result of the step before it.

import { holdKeysWhile, playHeldKeys } from "./typeahead.js";

export class TaskQueue {
  #last = Promise.resolve();
  #unfinished = 0;
  #report;

  /** `report` is given the error of a task that fails. The next task waits for the promise that it returns. */
  constructor(report) {
    this.#report = report;
    holdKeysWhile(() => this.isBusy);
  }

  get isBusy() {
    return this.#unfinished > 0;
  }

  /** Queues a task, and returns a promise of whether it succeeded. The body is aria-busy until all have ended. */
  run(task) {
    this.#unfinished++;
    document.body.setAttribute("aria-busy", true);
    const outcome = this.#last.then(task).then(() => true, (error) => this.#report(error).then(() => false));
    this.#last = outcome.finally(() => {
      this.#unfinished--;
      queueMicrotask(() => {
        playHeldKeys();
        document.body.setAttribute("aria-busy", this.isBusy);
      });
    });
    return outcome;
  }
}
