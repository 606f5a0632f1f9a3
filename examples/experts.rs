//! One layer of a mixture of experts, with a shared expert that computes while the tokens travel.

use weftlink::experts::{Batch, Config, Mode};
use weftlink::{Communicator, Op, Result};

const EXPERTS: usize = 10;
const HIDDEN: usize = 64;
const TOP_K: usize = 2;
const MAX_TOKENS: usize = 32;

/// Stands in for an expert's network.
fn apply(expert: usize, value: f32) -> f32 {
    (value * (expert + 1) as f32).tanh()
}

/// Gives the greatest difference, on any rank, from the same layer worked out in one place.
pub(crate) fn run(world: &Communicator) -> Result<f32> {
    let config = Config::new(EXPERTS, HIDDEN, TOP_K).mode(Mode::LowLatency).max_tokens(MAX_TOKENS);
    let mut dispatcher = config.build::<f32>(world)?;

    // The ranks' batches differ in size. A gate would make the choices and the weights.
    let (rank, count) = (world.rank(), MAX_TOKENS / (world.rank() + 1));
    let tokens = Vec::from_iter((0..count * HIDDEN).map(|at| ((at + rank) as f32).sin()));
    let choices = Vec::from_iter((0..count * TOP_K).map(|at| ((7 * at + rank) % EXPERTS) as i32));
    let weights = [0.75, 0.25].repeat(count);

    dispatcher.dispatch_send(Batch::new(&tokens, &choices, &weights))?;
    let shared = Vec::from_iter(tokens.iter().map(|&value| apply(EXPERTS, value)));
    let mut rows = vec![0.0; dispatcher.incoming_rows()? * HIDDEN];
    let route = dispatcher.dispatch_receive(&mut rows)?;

    for (expert, group) in route.groups() {
        let group = &mut rows[group.start * HIDDEN..group.end * HIDDEN];
        group.iter_mut().for_each(|value| *value = apply(expert, *value));
    }
    let mut output = vec![0.0; count * HIDDEN];
    dispatcher.combine(&route, &rows, &mut output)?;
    output.iter_mut().zip(shared).for_each(|(routed, shared)| *routed += shared);

    let mut error = [0f32];
    for (at, (&value, found)) in tokens.iter().zip(output).enumerate() {
        let own = at / HIDDEN * TOP_K..(at / HIDDEN + 1) * TOP_K;
        let routed: f32 = own.map(|it| weights[it] * apply(choices[it] as usize, value)).sum();
        error[0] = error[0].max((routed + apply(EXPERTS, value) - found).abs());
    }
    world.allreduce_in_place(&mut error, Op::Max)?;
    Ok(error[0])
}

fn main() -> Result<()> {
    let world = weftlink::init()?;
    let error = run(&world)?;
    if world.rank() == 0 {
        println!("{EXPERTS} experts on {} ranks: the greatest error is {error:e}", world.size());
    }
    Ok(())
}
