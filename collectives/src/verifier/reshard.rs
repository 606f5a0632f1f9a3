//! Proves the plans of conversions. A symbol is a term of the source, and an element of the tensor.

use std::ops::Range;

use super::deliver;
use super::machine::{Machine, Step};
use super::values::{Forest, Tree, Value};
use crate::plan::Span;
use crate::reshard::{Conversion, Direction, Grain, Layout, Mesh, Placement, Plan, Planner, Work};
use crate::{Chooser, Cluster, DataType, Op, Tuning};

const TYPE: DataType = DataType::U64;
const ELEMENT: usize = TYPE.size();
const IDENTITY: Value = Value { tree: Tree::MAX, element: 0 };

/// The tensor's elements in a rank's shard, in order.
fn elements(layout: &Layout, shape: &[usize], rank: usize) -> Vec<u32> {
    let Some(shard) = layout.shard(shape, rank).unwrap() else { return Vec::new() };
    let extend = |outer: Vec<u32>, (part, &len): (Range<usize>, &usize)| {
        let row = |at: u32| part.clone().map(move |index| at * len as u32 + index as u32);
        outer.into_iter().flat_map(row).collect()
    };
    shard.into_iter().zip(shape).fold(vec![0], extend)
}

fn partial_axes(layout: &Layout) -> Vec<usize> {
    let axes = layout.mesh().axes().iter().zip(layout.placements());
    axes.filter(|it| matches!(it.1, Placement::Partial(_))).map(|it| *it.0).collect()
}

fn term_of(layout: &Layout, rank: usize) -> Option<usize> {
    let mut place = layout.mesh().ranks().iter().position(|&it| it == rank)?;
    let (mut term, mut terms) = (0, 1);
    for (size, placement) in layout.mesh().axes().iter().zip(layout.placements()).rev() {
        if let Placement::Partial(_) = placement {
            (term, terms) = (term + place % size * terms, terms * size);
        }
        place /= size;
    }
    Some(term)
}

fn run_round(
    plan: &Plan,
    round: usize,
    on: &mut Machine,
    forest: &mut Forest,
) -> Result<(), String> {
    plan.work(round, |work| match work {
        Work::Copy { from, into, rows } => (0..rows.count).try_for_each(|row| {
            let of = |all: Span, side: usize| all.start().span(row * rows.strides[side], rows.len);
            on.take(Step::Copy { from: of(from, 0), into: of(into, 1) }, forest)
        }),
        Work::Reduce { into, left, right, .. } => {
            on.take(Step::Reduce { into, left, right }, forest)
        }
        Work::Identity { into, .. } => {
            let cells = on.cells(into)?;
            on.memory[cells].fill(Some(IDENTITY));
            Ok(())
        }
    })?;
    plan.messages(round).try_for_each(|(direction, peer, span)| match direction {
        Direction::Send => on.take(Step::Send { to: peer, data: span }, forest),
        Direction::Receive => on.take(Step::Receive { from: peer, into: span, with: None }, forest),
    })
}

fn verify(conversion: &Conversion<'_>, plans: &[Plan]) -> Result<(), String> {
    let Conversion { shape, layouts: [from, to], .. } = *conversion;
    let (axes, ranks) = (partial_axes(from), 0..plans.len());
    let terms: usize = axes.iter().product();
    let machine = |rank: usize| {
        let tree = term_of(from, rank).unwrap_or(0) as Tree;
        let inputs = elements(from, shape, rank).into_iter();
        let mut memory = Vec::from_iter(inputs.map(|element| Some(Value { tree, element })));
        let (input, output) = (memory.len(), memory.len() + elements(to, shape, rank).len());
        assert_eq!(plans[rank].lens.map(|len| len.unwrap_or(0)), [input, output - input]);
        memory.resize(output + plans[rank].scratch_bytes / ELEMENT, None);
        let buffers = [0..input, input..output, output..memory.len()];
        Machine { memory, buffers, element: ELEMENT, messages: Vec::new() }
    };
    let (mut machines, mut forest) =
        (Vec::from_iter(ranks.clone().map(machine)), Forest::new(terms));
    for round in 0..plans.iter().map(|plan| plan.rounds).max().unwrap_or(0) {
        for rank in ranks.clone().filter(|&rank| round < plans[rank].rounds) {
            run_round(&plans[rank], round, &mut machines[rank], &mut forest)
                .map_err(|fault| format!("rank {rank}, round {round}: {fault}"))?;
        }
        deliver(&mut machines, &mut forest, &mut vec![Vec::new(); plans.len()])?;
    }

    // By element, and by term of the destination.
    let mut found = vec![vec![None; partial_axes(to).iter().product()]; shape.iter().product()];
    for (rank, machine) in machines.iter().enumerate() {
        let values = machine.read(machine.buffers[1].clone())?;
        for (element, value) in elements(to, shape, rank).into_iter().zip(values) {
            let replicas = &mut found[element as usize][term_of(to, rank).unwrap()];
            if value != IDENTITY && value.element != element {
                return Err(format!("rank {rank} has element {} for {element}", value.element));
            } else if *replicas.get_or_insert(value.tree) != value.tree {
                return Err(format!("the replicas of element {element} differ"));
            }
        }
    }
    let in_mesh_order = axes.iter().rev().fold(Vec::from_iter(0..terms as Tree), |trees, &size| {
        let fold = |all: &[Tree]| all.iter().copied().reduce(|a, b| forest.combine(a, b));
        trees.chunks(size).filter_map(fold).collect()
    });
    for targets in found {
        let trees = Vec::from_iter(targets.into_iter().flatten().filter(|&it| it != IDENTITY.tree));
        let all = trees.iter().copied().reduce(|left, right| forest.combine(left, right));
        forest.check_holds(all.ok_or("an element is lost")?, terms)?;
        if trees.len() == 1 && trees != in_mesh_order {
            return Err("the terms are not reduced in the mesh's order".to_owned());
        }
    }
    Ok(())
}

fn plans(conversion: &Conversion<'_>, grain: Grain, ranks: usize) -> Vec<Plan> {
    conversion.validate(ranks).unwrap();
    let planner = Planner::new(conversion, grain);
    (0..ranks).map(|rank| planner.plan(rank)).collect()
}

/// A few elements take many shares and rounds.
fn fine_grain(random: &mut fastrand::Rng) -> Grain {
    let mut bytes = |most| random.usize(1..=most) * ELEMENT;
    let (segment, scratch, least_share, local_piece) = (bytes(9), bytes(99), bytes(9), bytes(9));
    Grain { segment, scratch, least_piece: ELEMENT, least_share, local_piece }
}

fn usual_grain(ranks: usize) -> Grain {
    let cluster = Cluster::default();
    Grain::of(&Chooser::new(cluster, cluster.hosts(ranks), Tuning::default()))
}

fn any_layout(random: &mut fastrand::Rng, dimensions: usize, pool: &[usize]) -> Layout {
    let mut axes = Vec::from_iter((0..random.usize(..=3)).map(|_| random.usize(1..=5)));
    while axes.iter().product::<usize>() > pool.len() {
        axes.pop();
    }
    let mesh = Mesh::new(axes.clone(), pool[..axes.iter().product()].iter().copied());
    let placements = axes.iter().map(|_| match random.usize(..4 + 2 * dimensions) {
        0 => Placement::Broadcast,
        1 | 2 => Placement::Partial(Op::Sum),
        3 => Placement::Partial(Op::Max),
        split => Placement::Split(split % dimensions),
    });
    let layout = Layout::new(&mesh, placements);
    if random.bool() { layout.chunked() } else { layout }
}

#[test]
fn any_layout_becomes_any_other() {
    let cases = if super::tests::is_long_run() { 300_000 } else { 3000 };
    for seed in 0..cases {
        let random = &mut fastrand::Rng::with_seed(seed);
        let shape = Vec::from_iter((0..random.usize(..=3)).map(|_| random.usize(..=7)));
        let mut pool = Vec::from_iter(0..random.usize(1..=24));
        let from = any_layout(random, shape.len(), &pool);
        if random.bool() {
            random.shuffle(&mut pool);
        }
        let to = any_layout(random, shape.len(), &pool);
        let conversion = Conversion { shape: &shape, data_type: TYPE, layouts: [&from, &to] };
        let plans = plans(&conversion, fine_grain(random), pool.len());
        assert_eq!(verify(&conversion, &plans), Ok(()), "seed {seed}: {conversion}");
    }
}

#[test]
fn the_plans_of_another_conversion_do_not_pass() {
    let line = |placement, ranks: [usize; 2]| Layout::new(&Mesh::line(ranks), [placement]);
    let to = line(Placement::Broadcast, [0, 1]);
    for (planned, asked, fault) in [
        (line(Placement::Split(0), [1, 0]), Placement::Split(0), "has element 2 for 0"),
        (to.clone(), Placement::Partial(Op::Sum), "replicas of element 0 differ"),
    ] {
        let conversion = |from| Conversion { shape: &[4], data_type: TYPE, layouts: [from, &to] };
        let (plans, asked) = (plans(&conversion(&planned), usual_grain(2), 2), line(asked, [0, 1]));
        let found = verify(&Conversion { layouts: [&asked, &to], ..conversion(&to) }, &plans);
        assert!(found.as_ref().is_err_and(|it| it.contains(fault)), "{found:?}");
    }
}

#[test]
fn no_more_moves_than_has_to_and_the_ranks_share_it() {
    use Placement::{Broadcast as B, Split as S};
    const P: Placement = Placement::Partial(Op::Sum);
    let (shape, tensor) = ([1024, 1024], (1 << 20) * ELEMENT);
    // What all ranks send and what the busiest does, in 64ths of the tensor.
    for (from, to, first, all, busiest) in [
        (P, B, 8, 15 * 64, 15 * 8),
        (P, B, 0, 14 * 64, 14 * 8),
        (P, S(0), 0, 7 * 64, 7 * 8),
        (P, P, 0, 0, 0),
        (P, P, 8, 8 * 64, 64),
        (S(0), B, 0, 7 * 64, 7 * 8),
        (S(0), S(1), 0, 7 * 8, 7),
        (S(1), P, 0, 0, 0),
        (B, S(1), 0, 0, 0),
        (B, P, 0, 0, 0),
        (B, S(0), 8, 64, 8),
        (B, B, 8, 8 * 64, 64),
    ] {
        let from = Layout::new(&Mesh::line(0..8), [from]);
        let to = Layout::new(&Mesh::line(first..first + 8), [to]);
        let conversion = Conversion { shape: &shape, data_type: TYPE, layouts: [&from, &to] };
        let plans = plans(&conversion, usual_grain(16), 16);
        let sent = plans.iter().map(|plan| plan.traffic(Direction::Send) * 64 / tensor);
        assert_eq!((sent.clone().sum(), sent.max()), (all, Some(busiest)), "{conversion}");
    }
}

#[test]
fn scratch_memory_does_not_grow_with_the_tensor() {
    for seed in 0..300 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let shape = [(); 3].map(|()| 1 << random.usize(..=16) | random.usize(..8));
        let pool = Vec::from_iter(0..64);
        let layouts = [(); 2].map(|()| any_layout(random, shape.len(), &pool));
        let conversion = Conversion { shape: &shape, data_type: TYPE, layouts: layouts.each_ref() };
        let grain = usual_grain(pool.len());
        for plan in plans(&conversion, grain, pool.len()) {
            assert!(plan.scratch_bytes <= 3 * grain.scratch, "seed {seed}: {conversion}");
        }
    }
}
