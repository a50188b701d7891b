// Like ticker.py. Its clock counts from its start.
package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"
)

func main() {
	var ticks atomic.Int64
	start := time.Now()
	go func() {
		for range time.Tick(50 * time.Millisecond) {
			ticks.Add(1)
		}
	}()
	listener, _ := net.Listen("tcp4", ":7000")
	for {
		link, _ := listener.Accept()
		go func() {
			for lines := bufio.NewScanner(link); lines.Scan(); {
				fmt.Fprintf(link, "%f %d\n", time.Since(start).Seconds(), ticks.Load())
			}
		}()
		if len(os.Args) > 1 {
			go func() {
				for range time.Tick(20 * time.Second) {
					fmt.Fprintln(link, "beat")
				}
			}()
		}
	}
}
