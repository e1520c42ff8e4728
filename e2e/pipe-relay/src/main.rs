//! Serves a named pipe, and relays each connection to a port on loopback.

#[cfg(windows)]
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    use tokio::net::{TcpStream, windows::named_pipe::ServerOptions};

    let [pipe, port] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: pipe-relay PIPE PORT")
    };
    let mut next = ServerOptions::new().create(pipe)?;
    loop {
        next.connect().await?;
        // With no free instance for a while, the next client finds the pipe busy.
        let mut driver = TcpStream::connect(format!("127.0.0.1:{port}")).await?;
        let mut client = next;
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut driver).await });
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        next = ServerOptions::new().create(pipe)?;
    }
}

#[cfg(not(windows))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("only Windows has named pipes")
}
