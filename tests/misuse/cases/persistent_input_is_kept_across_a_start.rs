fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut persistent = world.persistent(&weftlink::Collective::broadcast(0), vec![0u8; 8])?;
    let input = persistent.input_mut()?;
    input[0] = 1;
    persistent.start()?;
    #[cfg(misuse)]
    input.fill(2);
    persistent.wait()
}
