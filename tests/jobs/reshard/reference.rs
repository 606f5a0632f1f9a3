//! What a tensor is, worked out by gathering all its shards. It shares no code with the library.

use weftlink::reshard::{Layout, Mesh, Placement};
use weftlink::{Communicator, Op};

const POISON: i64 = 0x5a5a_5a5a;

#[derive(Clone, Debug)]
pub(super) struct Spread {
    pub(super) axes: Vec<(usize, Placement)>,
    pub(super) ranks: Vec<usize>,
    pub(super) is_chunked: bool,
}

/// A block of a tensor, as its elements' positions in the whole, and their values.
type Block = Vec<(usize, i64)>;

impl Spread {
    pub(super) fn layout(&self) -> Layout {
        let mesh = Mesh::new(self.axes.iter().map(|axis| axis.0), self.ranks.clone());
        let layout = Layout::new(&mesh, self.axes.iter().map(|axis| axis.1));
        if self.is_chunked { layout.chunked() } else { layout }
    }

    fn place_on_axes(&self, rank: usize) -> Option<Vec<usize>> {
        let (place, mut stride) = (self.ranks.iter().position(|&it| it == rank)?, self.ranks.len());
        let on_axis = |&(size, _): &(usize, _)| {
            stride /= size;
            place / stride % size
        };
        Some(self.axes.iter().map(on_axis).collect())
    }

    /// Those of a rank's shard, in the order in which it is stored.
    fn positions(&self, shape: &[usize], rank: usize) -> Vec<usize> {
        let Some(place) = self.place_on_axes(rank) else { return Vec::new() };
        let mut indexes = Vec::from_iter(shape.iter().map(|&len| Vec::from_iter(0..len)));
        for (&(size, placement), at) in self.axes.iter().zip(place) {
            let Placement::Split(dimension) = placement else { continue };
            let all = &indexes[dimension];
            indexes[dimension] = if self.is_chunked {
                all.chunks(all.len().div_ceil(size).max(1)).nth(at).unwrap_or_default().to_vec()
            } else {
                let dealt = |part: usize| (part..all.len()).step_by(size).count();
                all[(0..at).map(dealt).sum()..][..dealt(at)].to_vec()
            };
        }
        indexes.iter().zip(shape).fold(vec![0], |outer, (inner, len)| {
            outer.iter().flat_map(|start| inner.iter().map(move |at| start * len + at)).collect()
        })
    }

    /// A rank's shard of some tensor. Replicas agree, and terms do not.
    fn shard(&self, shape: &[usize], rank: usize, seed: u64) -> Vec<i64> {
        let place = self.axes.iter().zip(self.place_on_axes(rank).unwrap_or_default());
        let place = place.filter(|(axis, _)| axis.1 != Placement::Broadcast);
        let mut random =
            fastrand::Rng::with_seed(place.fold(seed, |all, (_, at)| all * 16 + at as u64));
        self.positions(shape, rank).iter().map(|_| random.i64(-1000..1000)).collect()
    }

    /// The whole tensor, from every rank's shard.
    fn gather(&self, world: &Communicator, shape: &[usize], shard: &[i64]) -> Block {
        let (mut own, len) = (shard.to_vec(), shape.iter().product::<usize>().max(1));
        own.resize(len, 0);
        let mut all = vec![0; len * world.size()];
        world.gather(&own, &mut all, 0).unwrap();
        if world.rank() > 0 {
            return Block::new();
        }
        let block = |&rank: &usize| {
            Block::from_iter(
                self.positions(shape, rank).into_iter().zip(all[rank * len..].iter().copied()),
            )
        };
        let mut blocks = Vec::from_iter(self.ranks.iter().map(block));
        for &(size, placement) in self.axes.iter().rev() {
            let merge =
                |group: &[Block]| group.iter().cloned().reduce(|a, b| join(a, b, placement));
            blocks = blocks.chunks(size).filter_map(merge).collect();
        }
        blocks[0].sort_unstable();
        blocks.remove(0)
    }
}

fn join(mut left: Block, right: Block, placement: Placement) -> Block {
    match placement {
        Placement::Split(_) => left.extend(right),
        Placement::Partial(op) => {
            left.iter_mut().zip(right).for_each(|((_, ours), (_, theirs))| {
                *ours = match op {
                    Op::Sum => ours.wrapping_add(theirs),
                    Op::Min => theirs.min(*ours),
                    _ => theirs.max(*ours),
                }
            })
        }
        _ => assert!(left == right, "replicas differ"),
    }
    left
}

/// Converts a tensor, and has rank 0 check that it is still the same one.
pub(super) fn convert(world: &Communicator, shape: &[usize], [from, to]: [&Spread; 2], seed: u64) {
    let (rank, layouts) = (world.rank(), [from.layout(), to.layout()]);
    let input = from.shard(shape, rank, seed);
    let mut output = vec![POISON; to.positions(shape, rank).len()];
    let case = format!("seed {seed}: {shape:?} from {} to {}", layouts[0], layouts[1]);
    world.reshard(shape, &layouts[0], &layouts[1], (&input, &mut output)).expect(&case);
    let (before, after) = (from.gather(world, shape, &input), to.gather(world, shape, &output));
    assert!(before == after, "{case}");
    assert!(rank > 0 || before.len() == shape.iter().product::<usize>(), "{case}");
}
