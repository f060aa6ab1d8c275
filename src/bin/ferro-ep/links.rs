//! The links within NVLink domains, as `doctor` shows them.

use serde::{Deserialize, Serialize};

/// What a rank's kernel achieved on the memory of one other rank.
#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub peer: usize,
    pub same_gpu: bool,
    pub latency_us: f64,
    pub write_gbps: f64,
    pub read_gbps: f64,
    pub fence_us: f64,
    pub loaded_fence_us: f64,
}

/// A heading, its decimal places, and the figure.
type Column = (&'static str, usize, fn(&Peer) -> f64);

const COLUMNS: [Column; 5] = [
    ("latency us", 2, |link| link.latency_us),
    ("write GB/s", 0, |link| link.write_gbps),
    ("read GB/s", 0, |link| link.read_gbps),
    ("fence us", 2, |link| link.fence_us),
    ("loaded fence us", 1, |link| link.loaded_fence_us),
];

/// A line for each rank that has peers, with the range of each figure over them.
pub fn table(by_rank: &[&[Peer]]) -> Vec<String> {
    let line = |rank: &str, cells: [String; 5], last: &str| {
        format!("  {rank:>4}{}  {last:>12}", cells.map(|cell| format!("{cell:>17}")).concat())
    };
    let rows = by_rank.iter().enumerate().filter_map(|(rank, links)| {
        let slowest = links.iter().min_by(|a, b| a.write_gbps.total_cmp(&b.write_gbps))?;
        let cells = COLUMNS.map(|(_, places, figure)| range(links.iter().map(figure), places));
        Some(line(&rank.to_string(), cells, &slowest.peer.to_string()))
    });
    let mut lines: Vec<_> = rows.collect();
    if lines.is_empty() {
        return lines;
    }
    let heading = line("rank", COLUMNS.map(|(name, ..)| name.to_owned()), "slowest peer");
    lines.splice(..0, ["\nlinks to the other ranks of a domain, on 16 SMs".to_owned(), heading]);
    if by_rank.iter().copied().flatten().any(|link| link.same_gpu) {
        lines.push(
            "  Ranks share a GPU. Their figures are those of its own memory and of their \
             competition for it,\n  not of any link. Give each rank a GPU to measure links."
                .into(),
        );
    }
    lines
}

fn range(figures: impl Iterator<Item = f64> + Clone, places: usize) -> String {
    let ends = [f64::min, f64::max].map(|pick| figures.clone().reduce(pick).unwrap_or(f64::NAN));
    let [least, most] = ends.map(|figure| format!("{figure:.places$}"));
    if least == most { least } else { format!("{least} to {most}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(peer: usize, write_gbps: f64, same_gpu: bool) -> Peer {
        let (latency_us, read_gbps, fence_us, loaded_fence_us) = (1.5, 300.0, 2.0, 9.0);
        Peer { peer, same_gpu, latency_us, write_gbps, read_gbps, fence_us, loaded_fence_us }
    }

    #[test]
    fn the_table_gives_ranges_and_says_when_no_link_was_crossed() {
        assert!(table(&[&[], &[]]).is_empty());
        let lines = table(&[&[], &[link(2, 370.0, false), link(3, 50.0, false)]]);
        let words: Vec<_> = lines.last().unwrap().split_whitespace().collect();
        assert_eq!(words.join(" "), "1 1.50 50 to 370 300 2.00 9.0 3");
        assert!(table(&[&[link(1, 900.0, true)]]).last().unwrap().contains("share a GPU"));
    }
}
