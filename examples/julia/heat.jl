# Solves the heat equation on a square plate, one of whose edges is kept hot.
#
#     hpctune run --progress 'step (\d+)' -- julia heat.jl [STEPS] > heat.log
#
# Julia compiles its functions while it runs, so hpctune takes the progress from the printed lines.

function relax!(next, plate)
    @inbounds for j in 2:size(plate, 2)-1, i in 2:size(plate, 1)-1
        next[i, j] = (plate[i-1, j] + plate[i+1, j] + plate[i, j-1] + plate[i, j+1]) / 4
    end
end

function main(steps)
    plate = ones(1500, 1500)
    plate[:, 1] .= 100
    next = copy(plate)
    for step in 1:steps
        relax!(next, plate)
        plate, next = next, plate
        if step % 10 == 0
            println("step $step temperature $(round(plate[750, 5], digits=3))")
            flush(stdout)
        end
    end
end

main(isempty(ARGS) ? 40_000 : parse(Int, ARGS[1]))
