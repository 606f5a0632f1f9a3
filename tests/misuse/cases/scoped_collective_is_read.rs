use weftlink::{Collective, Op};

fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let (input, mut output) = ([1u8; 8], [0u8; 8]);
    world.scope(|scope| {
        let sum = Collective::allreduce(Op::Sum);
        std::mem::forget(world.start_in(scope, &sum, (&input, &mut output))?);
        #[cfg(misuse)]
        dbg!(output.first());
        Ok(())
    })?;
    dbg!(output.first());
    Ok(())
}
