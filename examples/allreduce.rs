//! Adds up one number from each rank.

fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut sum = [world.rank() as f64 + 1.0];
    world.allreduce_in_place(&mut sum, weftlink::Op::Sum)?;
    println!("rank {} of {}: the sum is {}", world.rank(), world.size(), sum[0]);
    Ok(())
}
