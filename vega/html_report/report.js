// Draws the charts and fills the tables. Users' text reaches the page only as textContent.
(() => {
  "use strict";
  const ROWS_A_PAGE = 20;
  const FIXED_COLUMNS = 3; // the trial, its status and its result are never folded
  const WIDE_COLUMN = 200;
  const PHONE = matchMedia("(max-width: 700px)"); // there a table scrolls, since most columns would be folded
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

  // Choose the columns that move to a second line so that the rest fit: the very wide ones, and then the last ones.
  function columnsToFold(widths, room) {
    const rank = (index) => (widths[index] > WIDE_COLUMN ? widths.length + widths[index] : index);
    const order = [...widths.keys()].slice(FIXED_COLUMNS).sort((a, b) => rank(b) - rank(a));
    const folded = [];
    let excess = widths.reduce((sum, width) => sum + width, 0) - room;
    while (excess > 0.5 && order.length) {
      folded.push(order.shift());
      excess -= widths[folded.at(-1)];
    }
    return folded.sort((a, b) => a - b);
  }

  function foldedRow(parts, width, className = "") {
    const [row, cell] = [element("tr", "", `folded ${className}`), element("td")];
    cell.colSpan = width;
    cell.append(...parts);
    row.append(cell);
    return row;
  }

  function fillTable(section, { columns, rows, errors }) {
    const [filter, position, previous, next] = section.querySelector(".controls").children;
    const [frame, head, body] = [".scroll", "thead", "tbody"].map((name) => section.querySelector(name));
    const state = { rows, page: 0, column: null, sign: 1 };
    let texts = null;

    function header(tag, index) {
      const [cell, button, name] = [element(tag), element("button"), columns[index]];
      const cut = name.lastIndexOf(".") + 1;
      button.append(element("small", name.slice(0, cut)));
      for (const word of name.slice(cut).split(/(?<=_)/)) button.append(word, element("wbr"));
      button.onclick = () => {
        Object.assign(state, { column: index, sign: state.column === index ? -state.sign : 1 });
        arrange();
        head.querySelector("[aria-sort] button").focus();
      };
      if (state.column === index) cell.setAttribute("aria-sort", state.sign > 0 ? "ascending" : "descending");
      cell.append(button);
      return cell;
    }

    function linesOf(values, kept, folded) {
      const status = values[1].replaceAll(",", "");
      const lines = [element("tr", "", status)];
      lines[0].append(...kept.map((index) => element("td", index ? shown(values[index]) : values[0])));
      const pairs = folded.filter((index) => values[index] !== null).map((index) => {
        const pair = element("span");
        pair.append(element("small", `${columns[index]} `), shown(values[index]));
        return pair;
      });
      if (pairs.length) lines.push(foldedRow(pairs, kept.length, status));
      return values.at(-1) === null ? lines : [...lines, errorRow(errors[values.at(-1)], kept.length)];
    }

    function draw(page, folded) {
      const kept = [...columns.keys()].filter((index) => !folded.includes(index));
      head.replaceChildren(element("tr"));
      head.firstChild.append(...kept.map((index) => header("th", index)));
      if (folded.length && rows.length > 1) head.append(foldedRow(folded.map((i) => header("span", i)), kept.length));
      body.replaceChildren(...page.flatMap((values) => linesOf(values, kept, folded)));
    }

    function show() {
      const first = state.page * ROWS_A_PAGE;
      const page = state.rows.slice(first, first + ROWS_A_PAGE);
      draw(page, []);
      if (frame.scrollWidth > frame.clientWidth && !PHONE.matches) {
        const widths = [...head.firstChild.children].map((cell) => cell.getBoundingClientRect().width);
        draw(page, columnsToFold(widths, frame.clientWidth));
      }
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

    for (const button of [previous, next]) {
      button.onclick = () => {
        state.page += Number(button.dataset.move);
        show();
      };
    }
    filter.oninput = arrange;
    section.querySelector(".controls").classList.toggle("idle", rows.length <= ROWS_A_PAGE);
    addEventListener("resize", show);
    show();
  }

  function offerPoints(section) {
    const [rows, commands] = ["tbody tr", ".commands"].map((name) => [...section.querySelectorAll(name)]);
    for (const row of rows) {
      row.onclick = () => {
        row.querySelector("input").checked = true;
        commands.forEach((block, index) => (block.hidden = rows[index] !== row));
      };
    }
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
    document.querySelectorAll("#points").forEach(offerPoints);
    for (const [index, place] of document.querySelectorAll(".chart").entries()) {
      await new Promise((resolve) => setTimeout(resolve)); // so that the page answers in between
      await drawChart(place, charts[index]);
    }
    document.body.dataset.drawn = "true";
  }

  start();
})();
