const COPIED_MS = 2000;

function copyButton(text, source, label) {
  const button = h("button.copy", null, label);
  button.onclick = async () => {
    if (button.textContent !== label) return;
    try {
      await navigator.clipboard.writeText(text);
      button.textContent = "Copied";
      await new Promise((resolve) => setTimeout(resolve, COPIED_MS));
    } catch {
      // The browser refuses, as it does in a notebook's frame or over plain HTTP.
      const lines = [...source.childNodes];
      source.textContent = text;
      getSelection().selectAllChildren(source);
      button.textContent = "Selected: press Ctrl-C";
      await new Promise((resolve) => document.addEventListener("selectionchange", () => getSelection().isCollapsed && resolve()));
      source.replaceChildren(...lines);
    }
    button.textContent = label;
  };
  return button;
}

function code(lines, toCopy, label = "Copy") {
  const added = (line) => /^(\d+ )?\+/.test(line);
  const block = h("pre.fix", null, lines.map((line) => h(/^(\d+ )?- /.test(line) ? "del" : added(line) ? "ins" : "span", null, `${line}\n`)));
  return h("div.code", null, copyButton(toCopy, block, label), block);
}

const example = (of) => of.example && code(["# for example:", ...of.example.split("\n")], of.example);
const fixWords = (of) => h("p", null, h("b", null, "Fix: "), of.fix);

function siteLines(site) {
  const heading = (site.file || site.op) && h("div", null, h("b", null, site.place), site.facts && h("span.dim", null, ` ${site.facts}`));
  const more = (site.text ?? "").split("\n").length - 1; // the diff shows only those lines that change
  const label = more ? `Copy, to replace lines ${site.line} to ${site.line + more}` : "Copy";
  return [heading, site.replacement ? code(site.diff, site.replacement, label) : site.text && h("pre.source", null, site.text)];
}

/** Each line, then its fix. Lines in a row that share a fix have it once. */
function linesToFix(finding) {
  const rows = finding.sites.map((site, at) => {
    const next = finding.sites[at + 1];
    const shared = next && next.fix === site.fix && next.example === site.example;
    return h("div.site", null, siteLines(site), !shared && [fixWords(site), example(site)]);
  });
  return [...rows, example(finding)];
}

/** The lines that the finding's time goes to, computing against waiting. Its own fix speaks of the first. */
function linesThatTakeTheTime(finding) {
  const most = Math.max(...finding.sites.map((site) => site.cpu_ms + site.waiting_ms));
  const rows = finding.sites.map((site, at) => {
    const times = most > 0 && bar([["computing", "computing", site.cpu_ms], ["waiting", "waiting", site.waiting_ms]], most);
    const fix = at === 0 ? [fixWords(finding), example(site)] : !finding.fix.includes(site.fix) && [fixWords(site), example(site)];
    return h("div.site", null, siteLines(site), times, fix);
  });
  return rows.length ? rows : [fixWords(finding), example(finding)];
}

function findingCard(finding, loop, isFirst) {
  const rank = loop.ranks && finding.rank !== null && !finding.names_rank && h("span.dim", null, ` on rank ${finding.rank}`);
  const rounds = finding.is_opportunity && finding.changes === "numerics" && h("span.dim", null, " changes rounding");
  const badge = finding.short_gain && h("span.badge", { title: finding.gain }, finding.saving === null ? finding.short_gain : `saves ${finding.short_gain}`);
  return h(
    finding.severity === "warning" ? "section.finding.warning" : isFirst ? "section.finding.first" : finding.stands_out ? "section.finding" : "div.finding.note",
    { id: finding.id },
    h("h2", null, badge, finding.title, rank, rounds),
    finding.fixes_by_line ? linesToFix(finding) : linesThatTakeTheTime(finding),
    h("p", null, h("b", null, "Why: "), finding.message),
    finding.timeline && timeline(finding),
  );
}

function opportunitiesCard(cards, loop) {
  return h("section", { id: "opportunities" }, h("h2", null, cards.length ? "Opportunities, each by itself" : "Settings"), loop.in_use && h("p.dim", null, loop.in_use), cards);
}
