//! An allreduce over the backend. Start it with `weftlink run -n 4 -- unix-backend`.

use std::sync::Arc;

fn main() -> weftlink::Result<()> {
    let builder = weftlink::Builder::new().register(Arc::new(unix_backend::Unix));
    let world = builder.backend("unix").init()?;
    let mut sums = vec![world.rank() as u64 + 1; 100_000];
    world.allreduce_in_place(&mut sums, weftlink::Op::Sum)?;
    let route = world.backend((world.rank() + 1) % world.size())?;
    println!("the total is {}, by {route}", sums.iter().sum::<u64>());
    Ok(())
}
