//! Each rank has a term of a gradient. The sum is split by rows for an optimiser, and then by
//! columns on the last rank and the first.
//!
//! `weftlink run -n 4 -- target/debug/examples/reshard`

use weftlink::Op;
use weftlink::reshard::{Layout, Mesh, Placement};

const SHAPE: [usize; 2] = [6, 5];

fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let (rank, ranks) = (world.rank(), world.size());
    let everyone = Mesh::line(0..ranks);
    let ends = Mesh::line((0..ranks).rev().filter(|&it| it == 0 || it == ranks - 1));
    let terms = Layout::new(&everyone, [Placement::Partial(Op::Sum)]);
    let rows = Layout::new(&everyone, [Placement::Split(0)]);
    let columns = Layout::new(&ends, [Placement::Split(1)]);

    let gradient = Vec::from_iter((0..terms.shard_len(&SHAPE, rank)?).map(|index| index as f32));
    let mut own_rows = vec![0.0; rows.shard_len(&SHAPE, rank)?];
    world.reshard(&SHAPE, &terms, &rows, (&gradient, &mut own_rows))?;

    own_rows.iter_mut().for_each(|sum| *sum /= ranks as f32);
    let mut own_columns = vec![0.0; columns.shard_len(&SHAPE, rank)?];
    world.reshard(&SHAPE, &rows, &columns, (&own_rows, &mut own_columns))?;
    if let Some(shard) = columns.shard(&SHAPE, rank)? {
        println!("rank {rank} has columns {:?} of the mean: {own_columns:?}", shard[1]);
    }
    Ok(())
}
