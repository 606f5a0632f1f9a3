fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let buffer = weftlink::SharedBuffer::<u8>::zeroed(8)?;
    let request = world.start_recv(buffer, 0, 0);
    #[cfg(misuse)]
    dbg!(buffer[0]);
    let (result, buffer) = request.wait();
    dbg!(buffer[0]);
    result.map(drop)
}
