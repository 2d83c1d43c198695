// Draws the charts and fills the tables. Users' text reaches the page only as textContent.
(() => {
  "use strict";
  const ROWS_A_PAGE = 20;
  const { charts, tables } = JSON.parse(document.getElementById("data").textContent);

  function element(tag, text = "", className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  function shown(value) {
    if (typeof value !== "number") return value ?? "";
    if (Number.isInteger(value) || Math.abs(value) >= 1e4) return Math.round(value).toLocaleString("en");
    return Math.abs(value) < 1e-4 ? value.toExponential(2) : String(Number(value.toPrecision(4)));
  }

  // Numbers come before text, and empty cells last, whichever way a column is sorted.
  function compare(left, right, sign) {
    const [a, b] = [left, right].map((value) => (value === null ? 2 : typeof value === "number" ? 0 : 1));
    return a - b || sign * (left < right ? -1 : left > right ? 1 : 0);
  }

  function errorRow([message, traceback], width) {
    const [row, cell, details] = [element("tr", "", "error"), element("td"), element("details")];
    details.append(element("summary", message.split("\n")[0].slice(0, 300)));
    details.append(element("pre", `${message}\n\n${traceback}`.trim()));
    cell.colSpan = width;
    cell.append(details);
    row.append(cell);
    return row;
  }

  function fillTable(section, { columns, rows, errors }) {
    const [filter, position, previous, next] = section.querySelector(".controls").children;
    const headers = element("tr");
    const state = { rows, page: 0, column: null, sign: 1 };
    let texts = null;

    function show() {
      const first = state.page * ROWS_A_PAGE;
      const page = state.rows.slice(first, first + ROWS_A_PAGE);
      const lines = page.flatMap((values) => {
        const line = element("tr", "", values[1].replace(",", ""));
        line.append(...columns.map((_, index) => element("td", index ? shown(values[index]) : values[0])));
        return values.at(-1) === null ? [line] : [line, errorRow(errors[values.at(-1)], columns.length)];
      });
      section.querySelector("tbody").replaceChildren(...lines);
      position.textContent = page.length
        ? `${shown(first + 1)} to ${shown(first + page.length)} of ${shown(state.rows.length)}`
        : "No trial matches";
      previous.disabled = first === 0;
      next.disabled = first + ROWS_A_PAGE >= state.rows.length;
    }

    function arrange() {
      const wanted = filter.value.trim().toLowerCase();
      if (wanted) {
        texts ??= rows.map((row) => [...row.slice(0, -1), errors[row.at(-1)]?.[0]].join(" ").toLowerCase());
      }
      state.rows = rows.filter((_, index) => !wanted || texts[index].includes(wanted));
      if (state.column !== null) state.rows.sort((a, b) => compare(a[state.column], b[state.column], state.sign));
      state.page = 0;
      show();
    }

    columns.forEach((name, index) => {
      const [header, button] = [element("th"), element("button")];
      const cut = name.lastIndexOf(".") + 1;
      button.append(element("small", name.slice(0, cut)), name.slice(cut));
      button.onclick = () => {
        Object.assign(state, { column: index, sign: state.column === index ? -state.sign : 1 });
        for (const other of headers.children) other.removeAttribute("aria-sort");
        header.setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
        arrange();
      };
      header.append(button);
      headers.append(header);
    });
    for (const button of [previous, next]) {
      button.onclick = () => {
        state.page += Number(button.dataset.move);
        show();
      };
    }
    filter.oninput = arrange;
    section.querySelector(".controls").classList.toggle("idle", rows.length <= ROWS_A_PAGE);
    section.querySelector("thead").append(headers);
    show();
  }

  function drawChart(place, { data, layout }) {
    const style = getComputedStyle(document.body);
    const [quiet, line] = ["--quiet", "--line"].map((name) => style.getPropertyValue(name));
    const axis = { gridcolor: line, zeroline: false, automargin: true, exponentformat: "SI", minexponent: 4 };
    const isTouched = matchMedia("(pointer: coarse)").matches; // a finger must scroll the page, not zoom
    const whole = {
      margin: { l: 8, r: 8, t: 28, b: 8 },
      font: { family: style.fontFamily, size: 12, color: quiet },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      hovermode: "closest",
      dragmode: isTouched ? false : "zoom",
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    };
    return Plotly.newPlot(place, data, whole, { responsive: true, displayModeBar: false });
  }

  async function start() {
    document.querySelectorAll(".trials").forEach((section, index) => fillTable(section, tables[index]));
    for (const [index, place] of document.querySelectorAll(".chart").entries()) {
      await new Promise((resolve) => setTimeout(resolve)); // so that the page answers in between
      await drawChart(place, charts[index]);
    }
    document.body.dataset.drawn = "true";
  }

  start();
})();
