//! Random pairs of layouts, against a reference that places each head of each token by itself.

use std::ops::Range;

use fastrand::Rng;
use weftlink::kv::{Direction, Layout, Order, Pages};

use super::{BACKENDS, PAGE_BYTES, in_a_pair, notified};
use crate::harness::{Fabric, assert_same, is_long_run, noise, scaled, side_channel};

/// One end of a transfer.
#[derive(Debug)]
struct End {
    layers: usize,
    first_layer: usize,
    pages: usize,
    list: Vec<u32>,
    heads: Range<usize>,
    is_tokens_first: bool,
    has_planes_apart: bool,
    padding: usize,
}

#[derive(Debug)]
struct Case {
    layers: usize,
    planes: usize,
    tokens: usize,
    model_heads: usize,
    cell: usize,
    /// The source, and the destination.
    ends: [End; 2],
}

impl Case {
    fn new(random: &mut Rng) -> Self {
        let (layers, model_heads, count) =
            (random.usize(1..4), random.usize(1..7), random.usize(..12));
        let (shared_head, is_alike) = (random.usize(..model_heads), random.bool());
        let end = |random: &mut Rng| {
            let (pages, first_layer) = (count + random.usize(1..4), random.usize(..2));
            let mut list = Vec::from_iter(0..pages as u32);
            list.rotate_left(random.usize(..pages));
            (0..random.usize(..3))
                .for_each(|_| list.swap(random.usize(..pages), random.usize(..pages)));
            list.truncate(count);
            End {
                layers: first_layer + layers + random.usize(..2),
                first_layer,
                pages,
                list,
                heads: random.usize(..=shared_head)..random.usize(shared_head + 1..=model_heads),
                is_tokens_first: random.bool(),
                has_planes_apart: random.bool(),
                padding: [0, 0, 0, 24][random.usize(..4)],
            }
        };
        let (source, mut destination) = (end(random), end(random));
        if is_alike {
            destination = End {
                list: destination.list,
                pages: destination.pages,
                heads: source.heads.clone(),
                ..source
            };
        }
        let cell = [1, 7, 256, 4096, 9001][random.usize(..5)];
        let (planes, tokens) = (random.usize(1..3), random.usize(1..5));
        Self { layers, planes, tokens, model_heads, cell, ends: [source, destination] }
    }

    fn plane_bytes(&self, end: &End) -> usize {
        self.tokens * end.heads.len() * self.cell
    }

    fn stride(&self, end: &End) -> usize {
        self.plane_bytes(end) * if end.has_planes_apart { 1 } else { self.planes } + end.padding
    }

    fn layer_bytes(&self, end: &End) -> usize {
        self.stride(end) * end.pages * if end.has_planes_apart { self.planes } else { 1 }
    }

    fn layout(&self, end: &End) -> Layout {
        let order = if end.is_tokens_first { Order::TokensFirst } else { Order::HeadsFirst };
        let layout = Layout::new(end.layers, end.pages, self.planes * self.plane_bytes(end))
            .heads(end.heads.clone(), self.model_heads)
            .tokens(self.tokens, order)
            .page_stride(self.stride(end));
        if end.has_planes_apart {
            layout.planes_apart(self.planes)
        } else {
            layout.planes(self.planes)
        }
    }

    /// Where the cells that move start in an end's memory.
    fn cells(&self, end: &End) -> Vec<usize> {
        let [source, destination] = &self.ends;
        let heads = source.heads.clone().filter(|head| destination.heads.contains(head));
        let mut starts = Vec::new();
        for layer in end.first_layer..end.first_layer + self.layers {
            for (page, plane) in end
                .list
                .iter()
                .flat_map(|&it| (0..self.planes).map(move |plane| (it as usize, plane)))
            {
                let start = layer * self.layer_bytes(end)
                    + match end.has_planes_apart {
                        true => (plane * end.pages + page) * self.stride(end),
                        false => page * self.stride(end) + plane * self.plane_bytes(end),
                    };
                for head in heads.clone().map(|head| head - end.heads.start) {
                    starts.extend((0..self.tokens).map(|token| match end.is_tokens_first {
                        true => start + (token * end.heads.len() + head) * self.cell,
                        false => start + (head * self.tokens + token) * self.cell,
                    }));
                }
            }
        }
        starts
    }

    /// The memory of both ends, before the transfer.
    fn memories(&self, seed: u64) -> [Vec<u8>; 2] {
        [0, 1].map(|it| {
            noise(2 * seed + it as u64, self.ends[it].layers * self.layer_bytes(&self.ends[it]))
        })
    }

    fn apply(&self, [source, destination]: &mut [Vec<u8>; 2]) {
        for (from, to) in self.cells(&self.ends[0]).into_iter().zip(self.cells(&self.ends[1])) {
            destination[to..][..self.cell].copy_from_slice(&source[from..][..self.cell]);
        }
    }
}

#[test]
fn any_two_layouts_swap_the_heads_that_they_share_and_nothing_else() {
    let count = scaled(if is_long_run() { 1000 } else { 30 }, 8) as u64;
    for (round, fabric) in (0..).zip(Fabric::sample()) {
        in_a_pair(fabric, &Layout::new(1, 1, 1), |rank, agent, _, peer| {
            for seed in round * count..(round + 1) * count {
                let mut random = Rng::with_seed(seed);
                let case = Case::new(&mut random);
                let (side, starts) = (rank ^ random.usize(..2), rank == random.usize(..2));
                let (here, there) = (&case.ends[side], &case.ends[1 - side]);
                let mut expected = case.memories(seed);
                let mut memory = expected[side].clone();
                case.apply(&mut expected);

                let start = memory.as_mut_ptr();
                let layers =
                    (0..here.layers).map(|it| start.wrapping_add(it * case.layer_bytes(here)));
                // SAFETY: the memory is not used again until the pool has been dropped.
                let pool =
                    unsafe { agent.register("own", &case.layout(here), &Vec::from_iter(layers)) };
                let pool = pool.unwrap();
                side_channel::meet(&format!("case {seed}"), rank, 2);
                if starts {
                    let layers = here.first_layer..here.first_layer + case.layers;
                    let pages = Pages::new(&pool, &here.list, "own", &there.list);
                    let pages = pages.layers(layers, there.first_layer).notify(seed);
                    let transfer = if side == 0 { peer.push(&pages) } else { peer.pull(&pages) };
                    transfer.unwrap().wait().unwrap();
                } else {
                    let it = notified(agent);
                    let direction = if side == 0 { Direction::Pull } else { Direction::Push };
                    assert_eq!(
                        (it.tag, &*it.pool, it.direction, &it.peer),
                        (seed, "own", direction, &peer)
                    );
                    it.result.unwrap();
                }
                drop(pool);
                assert_same(&memory, &expected[side], format_args!("seed {seed}, {case:?}"));
            }
        });
    }
}

#[test]
fn adjacent_pages_go_as_one_message() {
    for fabric in BACKENDS {
        in_a_pair(fabric, &Layout::new(2, 40, PAGE_BYTES), |rank, agent, pool, peer| {
            let (adjacent, shifted) = (Vec::from_iter(0..20), Vec::from_iter(20..40));
            if rank == 1 {
                notified(agent).result.unwrap();
                return super::assert_filled(pool, 0..2, &shifted, 1);
            }
            let count_messages = |pages: Pages<'_>| {
                let before = peer.counters().unwrap().messages_sent;
                peer.push(&pages).unwrap().wait().unwrap();
                peer.counters().unwrap().messages_sent - before
            };
            super::fill(pool, 0..2, &adjacent, 1);
            let apart = count_messages(Pages::new(pool, &adjacent, "pool", &super::scattered(20)));
            let merged = count_messages(Pages::new(pool, &adjacent, "pool", &shifted).notify(0));
            assert_eq!(apart - merged, 2 * 19);
        });
    }
}
