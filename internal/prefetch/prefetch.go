// Package prefetch asks the processor for memory that will be needed soon. Unlike a load, that
// holds up no later instruction, so work goes on while many misses are under way.
package prefetch
