//! How `plan reshard` and `bench reshard` are told of a tensor and its layouts.

use weftlink::Op;
use weftlink::reshard::{Layout, Mesh, Placement};

const MAX_RANKS: usize = 1 << 20;

/// clap would take a bare `Vec` for an option that is given many times.
type List<T> = Vec<T>;

#[derive(clap::Args)]
pub(crate) struct ConversionArguments {
    /// The whole tensor's dimensions
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes, default_value = "2048x2048")]
    pub(crate) shape: List<usize>,

    /// For each axis of the source's mesh: S0, S1 and so on, B, P, Pmin or Pmax
    #[arg(long, value_name = "LAYOUT", value_parser = parse_placements, default_value = "P")]
    from: List<Placement>,

    /// The same, for the destination
    #[arg(long, value_name = "LAYOUT", value_parser = parse_placements, default_value = "B")]
    to: List<Placement>,

    /// The axes of the source's mesh, such as 2x4 [default: one]
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes)]
    from_mesh: Option<List<usize>>,

    /// The same, for the destination
    #[arg(long, value_name = "SIZES", value_parser = parse_sizes)]
    to_mesh: Option<List<usize>>,

    /// The source's ranks, such as 0-3,8 [default: all]
    #[arg(long, value_name = "RANKS", value_parser = parse_ranks)]
    from_ranks: Option<List<usize>>,

    /// The same, for the destination
    #[arg(long, value_name = "RANKS", value_parser = parse_ranks)]
    to_ranks: Option<List<usize>>,

    /// Split as torch.chunk does, and not as OneFlow does
    #[arg(long)]
    chunked: bool,
}

impl ConversionArguments {
    /// The source's and the destination's, in a job of this size.
    pub(crate) fn layouts(&self, size: usize) -> [Layout; 2] {
        let sides = [
            (&self.from, &self.from_mesh, &self.from_ranks),
            (&self.to, &self.to_mesh, &self.to_ranks),
        ];
        sides.map(|(placements, axes, ranks)| {
            let ranks = ranks.clone().unwrap_or_else(|| (0..size).collect());
            self.layout(&Mesh::new(axes.clone().unwrap_or(vec![ranks.len()]), ranks), placements)
        })
    }

    pub(crate) fn layout(&self, mesh: &Mesh, placements: &[Placement]) -> Layout {
        let layout = Layout::new(mesh, placements.iter().copied());
        if self.chunked { layout.chunked() } else { layout }
    }
}

/// A list as it is typed or pasted, such as `[S(0), B]`, without its case, spaces and brackets.
fn items(text: &str, separators: &[char]) -> Vec<String> {
    let text = text.to_lowercase().replace(|it: char| "[]()".contains(it), "");
    text.split(separators).map(|item| item.trim().to_owned()).collect()
}

fn parse_sizes(text: &str) -> Result<Vec<usize>, &'static str> {
    let sizes: Result<_, _> = items(text, &['x', '×', ',']).iter().map(|it| it.parse()).collect();
    sizes.map_err(|_| "give whole numbers, such as 8 or 2x4")
}

fn parse_placements(text: &str) -> Result<Vec<Placement>, String> {
    let placement = |item: &String| match &item.replace([' ', '_', '-'], "")[..] {
        _ if item.contains("s-") => None,
        "b" | "r" | "broadcast" | "replicate" => Some(Placement::Broadcast),
        "p" | "psum" | "partial" | "partialsum" => Some(Placement::Partial(Op::Sum)),
        "pmin" | "partialmin" => Some(Placement::Partial(Op::Min)),
        "pmax" | "partialmax" => Some(Placement::Partial(Op::Max)),
        split => (["split", "shard", "s"].iter().find_map(|name| split.strip_prefix(name)))
            .and_then(|dimension| dimension.parse().ok().map(Placement::Split)),
    };
    let unknown = |item| format!("{item:?} is none of S0, S1 and so on, B, P, Pmin and Pmax");
    items(text, &[',']).iter().map(|item| placement(item).ok_or_else(|| unknown(item))).collect()
}

fn parse_ranks(text: &str) -> Result<Vec<usize>, String> {
    let mut ranks = Vec::new();
    for item in items(text, &[',']) {
        let (first, last) = item.split_once('-').unwrap_or((&item, &item));
        match [first, last].map(|it| it.trim().parse::<usize>()) {
            [Ok(first), Ok(last)] if first <= last && last - first < MAX_RANKS - ranks.len() => {
                ranks.extend(first..=last);
            }
            _ => return Err(format!("give up to {MAX_RANKS} ranks, such as 0-3,8")),
        }
    }
    Ok(ranks)
}
