fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut buffer = vec![0u8; 8];
    // Forgetting the request would end the borrow, but not the receive.
    #[cfg(misuse)]
    let _request = world.start_recv::<&mut [u8]>(&mut buffer, 0, 0);
    world.start_recv(buffer, 0, 0).wait().0.map(drop)
}
