//! Broadcast as a scatter and then an allgather, for large messages.
//!
//! A tree makes the root send the whole message to each of its log n children. Here the message is
//! cut into one part per rank. The tree carries to each child only its subtree's parts, and then
//! the parts go round a ring. No rank sends more than twice the message.

use super::broadcast_binomial::Node;
use crate::plan::Buffer::Output;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BroadcastScatter;

impl Algorithm for BroadcastScatter {
    fn rounds(shape: &Shape) -> usize {
        shape.ranks + 1
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let (node, ranks) = (Node::of(shape), shape.ranks);
        let part = |number| Output.span(0, shape.len).part(number, ranks, 1);
        let subtree = |first: usize, width: usize| {
            let (first, last) = (part(first), part((first + width).min(ranks) - 1));
            Output.span(first.offset, last.offset + last.len - first.offset)
        };
        match round {
            0 => node.parent().into_iter().for_each(|parent| {
                steps.receive(shape.behind(parent), subtree(node.number, node.width));
            }),
            1 => node.children().for_each(|child| {
                steps.send(shape.ahead(child), subtree(node.number + child, child));
            }),
            // The root has every part, so the ring is open just before it.
            _ => {
                let passed_on = (node.number + ranks - (round - 2)) % ranks;
                if node.number + 1 < ranks {
                    steps.send(shape.ahead(1), part(passed_on));
                }
                if node.number != 0 {
                    steps.receive(shape.behind(1), part((passed_on + ranks - 1) % ranks));
                }
            }
        }
    }
}
