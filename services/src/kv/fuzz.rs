//! Reads a frame, and follows the plan that it asks for.

use super::plan::{Plan, Side};
use super::wire::{Frame, Key, Open};
use super::{Direction, Layout, Order};

fn own_layout() -> Layout {
    Layout::new(3, 9, 256).planes(2).heads(2..6, 8).tokens(4, Order::TokensFirst)
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let theirs = Layout::new(3, 5, 512).planes_apart(2).heads(0..8, 8).page_stride(300);
    let theirs = theirs.tokens(4, Order::HeadsFirst);
    let open = |direction, layout| {
        let (tag, pool, pages) = (Some(7), "pool".to_owned(), [vec![0, 1, 4], vec![7, 8, 2]]);
        let open = Open { direction, tag, pool, first_layer: Some(1), layers: 2, layout, pages };
        Frame::Open(open.into())
    };
    let frames = [
        Frame::Hello,
        open(Direction::Push, theirs.clone()),
        open(Direction::Pull, own_layout()),
        Frame::Accept(theirs),
        Frame::Release(2),
        Frame::Sending(3),
        Frame::Done,
        Frame::Refuse("no such pool".to_owned()),
        Frame::GiveUp("cancelled".to_owned()),
    ];
    frames.iter().map(|frame| frame.encode(Key::ours(1))).collect()
}

pub(crate) fn frame(bytes: &[u8]) -> bool {
    let Ok((key, frame)) = Frame::decode(bytes) else { return false };
    assert_eq!(frame.encode(key), bytes);
    match frame {
        Frame::Open(open) => stays_in_the_pool(&open.layout, open.pages),
        Frame::Accept(layout) => stays_in_the_pool(&layout, [vec![0], vec![8]]),
        _ => {}
    }
    true
}

fn stays_in_the_pool(theirs: &Layout, [their_pages, our_pages]: [Vec<u32>; 2]) {
    let ours = own_layout();
    if ours.check_pages(&our_pages, "").is_err() {
        return;
    }
    for (side, layouts, pages) in [
        (Side::Source, [&ours, theirs], [our_pages.clone(), their_pages.clone()]),
        (Side::Destination, [theirs, &ours], [their_pages, our_pages]),
    ] {
        let Ok(mut plan) = Plan::new(layouts, pages) else { return };
        let (mut runs, mut left) = (Vec::new(), plan.layer_bytes());
        loop {
            let cut = plan.next(side, &mut runs);
            assert!(runs.iter().all(|run| run.end <= ours.layer_bytes()));
            assert_eq!(runs.iter().map(|run| run.len()).sum::<usize>(), cut.len);
            left -= cut.len;
            assert_eq!(cut.ends_layer, left == 0);
            if cut.ends_layer {
                break;
            }
        }
    }
}
