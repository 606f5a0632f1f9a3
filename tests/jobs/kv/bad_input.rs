//! Mistakes, which are named at each end that they reach, and leave the connection working.

use weftlink::kv::{Layout, Order, Pages};
use weftlink::{Error, Reach};

use super::{accepted, in_a_pair, notified, start, ticket_of};
use crate::harness::{Fabric, Job, side_channel};

#[test]
fn what_is_wrong_here_is_refused_at_once() {
    let layout = Layout::new(2, 4, 64);
    in_a_pair(Fabric::any(), &layout, |_, agent, pool, peer| {
        for (layout, words) in [
            (Layout::new(0, 4, 64), "0 layers"),
            (Layout::new(2, 0, 64), "0 pages"),
            (Layout::new(2, 4, 0), "0 bytes"),
            (Layout::new(2, 1 << 31, 1 << 60), "do not fit"),
            (layout.clone().planes_apart(0), "0 planes"),
            (layout.clone().heads(2..5, 4), "heads 2..5"),
            (layout.clone().tokens(5, Order::HeadsFirst), "does not divide"),
            (layout.clone().page_stride(63), "64 or more"),
        ] {
            assert_fails!(agent.allocate("new", &layout), Error::Argument(_), words);
        }
        assert_fails!(agent.allocate("pool", &layout), Error::Argument(_), "already is a pool");
        assert_fails!(agent.allocate("", &layout), Error::Argument(_), "name has 0 bytes");
        // SAFETY: no pool is made.
        assert_fails!(unsafe { agent.register("new", &layout, &[]) }, Error::Length(_), "2 layers");
        assert_fails!(pool.write(2, 0, &[0; 64]), Error::Argument(_), "layer 2 is out of range");
        assert_fails!(pool.read(0, 4, &mut [0; 64]), Error::Argument(_), "page 4 is out of range");
        assert_fails!(pool.read(0, 0, &mut [0; 65]), Error::Length(_), "64 bytes");
        assert!(pool.layer_ptr(1).is_some() && pool.layer_ptr(2).is_none());

        let pages = |local, remote| Pages::new(pool, local, "pool", remote);
        for (pages, words) in [
            (pages(&[4], &[0]), "page 4 is out of range"),
            (pages(&[0, 1], &[0]), "2 pages here are paired with 1"),
            (pages(&[0, 1], &[3, 3]), "page 3 is listed twice"),
            (pages(&[0], &[0]).layers(1..3, 0), "layer 2 is out of range"),
            (pages(&[0], &[0]).layers(1..1, 0), "no layers"),
        ] {
            assert_fails!(peer.push(&pages), Error::Argument(_), words);
        }
        assert_fails!(peer.pull(&pages(&[1, 1], &[0, 2])), Error::Argument(_), "page 1 is listed");

        let held = pages(&[], &[]).layer_by_layer();
        let open = Vec::from_iter((0..4096).map(|_| peer.push(&held).unwrap()));
        assert_fails!(peer.push(&held), Error::Argument(_), "the limit is 4096");
        assert_fails!(open[0].release_layers(3), Error::Argument(_), "the transfer has 2");
    });
}

#[test]
fn what_is_wrong_there_is_named_at_both_ends() {
    let like = |layers, page_bytes| Layout::new(layers, 8, page_bytes).tokens(2, Order::HeadsFirst);
    let layout = like(2, 64).heads(0..2, 4);
    let cases = [
        (layout.clone(), "other", 0, "no pool named \"other\""),
        (layout.clone(), "pool", 8, "page 8 is out of range: pool \"pool\" has 0 to 7"),
        (like(3, 64).heads(0..2, 4), "pool", 0, "has 2 layers, and the other pool 3"),
        (like(2, 64).heads(2..4, 4), "pool", 0, "heads 2..4, and the destination 0..2"),
        (like(2, 64).heads(0..2, 8), "pool", 0, "8 heads in the model, and the destination 4"),
        (like(2, 128).heads(0..2, 4), "pool", 0, "32 bytes for a token of one head"),
        (layout.clone().planes(2), "pool", 0, "2 planes in a page"),
        (layout.clone().tokens(4, Order::HeadsFirst), "pool", 0, "4 tokens in a page"),
    ];
    in_a_pair(Fabric::any(), &layout, |rank, agent, pool, peer| {
        for (layout, name, page, words) in cases {
            if rank == 1 {
                assert_fails!(notified(agent).result, Error::Argument(_), words);
                continue;
            }
            let odd = agent.allocate("odd", &layout).unwrap();
            let transfer = peer.push(&Pages::new(&odd, &[0], name, &[page]).notify(0)).unwrap();
            assert_fails!(transfer.wait(), Error::Argument(_), "refused the transfer", words);
        }
        let pages = Pages::new(pool, &[0], "pool", &[1]);
        let beyond = peer.pull(&pages.clone().layers(0..2, 1)).unwrap();
        assert_fails!(beyond.wait(), Error::Argument(_), "layer 2 is out of range");
        peer.pull(&pages).unwrap().wait().unwrap();
    });
}

#[test]
fn only_an_agent_with_the_ticket_and_the_secret_connects() {
    Job::new(2, Fabric::any()).run_unstarted(|rank, builder| {
        let layout = Layout::new(1, 1, 1);
        let (agent, pool) = start(rank, builder.clone(), &layout);
        if rank == 1 {
            accepted(&agent);
            side_channel::wait_for("connected");
            drop(agent);
            return side_channel::announce("dropped");
        }
        let stranger =
            builder.secret("the secret of somebody else").kv_agent(Reach::ThisHost).unwrap();
        assert_fails!(
            stranger.connect(&ticket_of(1)),
            Error::NoConnection { .. },
            "WEFTLINK_SECRET"
        );
        let peer = agent.connect(&ticket_of(1)).unwrap();
        let foreign = stranger.allocate("pool", &layout).unwrap();
        let push = |pool| peer.push(&Pages::new(pool, &[0], "pool", &[0]));
        assert_fails!(push(&foreign), Error::Argument(_), "another agent's");
        push(&pool).unwrap().wait().unwrap();
        side_channel::announce("connected");
        side_channel::wait_for("dropped");
        assert_fails!(agent.connect(&ticket_of(1)), Error::NoConnection { .. }, "has been closed");
    });
}
